const search = document.querySelector("[type=search]");
const rows = Array.from(
  document.querySelectorAll(".test"),
  (row) => [row, row.querySelector("th").textContent.toLowerCase()],
);
search.hidden = false;
search.addEventListener("input", () => {
  const wanted = search.value.toLowerCase();
  for (const [row, id] of rows) row.hidden = !id.includes(wanted);
});
