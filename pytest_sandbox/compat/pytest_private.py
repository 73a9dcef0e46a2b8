"""All uses of pytest's private APIs, so that a new pytest release breaks only this file."""

import contextlib
import functools
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TextIO, TypeVar

import pytest

_STEPWISE_KEY = "cache/stepwise"
P = ParamSpec("P")
T = TypeVar("T")


def _wrap_private_api(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to raise a clear UsageError if a private pytest API has changed."""

    @functools.wraps(function)
    def call_checked(*arguments: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*arguments, **kwargs)
        except (AttributeError, KeyError, TypeError) as error:
            inner = error.__traceback__ and error.__traceback__.tb_next
            if inner and inner.tb_next:  # raised by a deeper frame, such as a fixture
                raise
            raise pytest.UsageError(
                f"pytest-sandbox does not work with pytest {pytest.__version__}, whose private "
                f"parts have changed ({error}). Upgrade pytest-sandbox, or install pytest 9.2."
            ) from None

    return call_checked


def list_builtin_plugins() -> list[str]:
    return [
        f"_pytest.{name}" for name in getattr(sys.modules["_pytest.config"], "default_plugins", ())
    ]


def get_base_temp(config: pytest.Config) -> Path | None:
    """Return the directory that holds the `tmp_path` of every worker, if it has been created."""
    path: Path | None = getattr(getattr(config, "_tmp_path_factory", None), "_basetemp", None)
    return path.parent if path and path.name.startswith("popen-gw") else path


def set_base_temp(config: pytest.Config, path: str | None) -> None:
    """Change --basetemp after configuration, and before the directory is created."""
    if path and (factory := getattr(config, "_tmp_path_factory", None)):
        config.option.basetemp, factory._given_basetemp = path, Path(path).absolute()


def count_finalizers(fixturedef: pytest.FixtureDef[Any]) -> int:
    return len(fixturedef._finalizers)


def parse_node_id(nodeid: str) -> Any:
    """Parse `nodeid` once. From pytest 9.2, each report would otherwise parse the string."""
    module = sys.modules.get("_pytest.nodeid")
    return getattr(module, "coerce_node_id", str)(nodeid)


@_wrap_private_api
def override_rewrite_directory(choose: Callable[[Path], Path]) -> None:
    """Store rewritten bytecode in the directory `choose(default .pyc path)`."""
    rewrite: Any = sys.modules["_pytest.assertion.rewrite"]
    original = rewrite.get_cache_dir
    rewrite.get_cache_dir = lambda file: choose(original(file) / (file.stem + rewrite.PYC_TAIL))


@_wrap_private_api
def patch_bytecode_filenames() -> None:
    """Correct `co_filename` in rewritten bytecode for pytest before 9.2.

    It holds the path at compile time. In a project copy, tracebacks, coverage and Hypothesis would
    look for the source there.
    """
    imp: Any = sys.modules["_imp"]
    rewrite: Any = sys.modules["_pytest.assertion.rewrite"]
    read = rewrite._read_pyc

    def read_and_fix(source: Path, *args: Any, **kwargs: Any) -> Any:
        if (code := read(source, *args, **kwargs)) is not None:
            imp._fix_co_filename(code, str(source))
        return code

    if pytest.version_tuple[:2] < (9, 2):
        rewrite._read_pyc = read_and_fix


@_wrap_private_api
def get_raw_ini(config: Any, name: str) -> object:
    """Return an ini value without the type check, which rejects TOML numbers, lists and tables."""
    if not hasattr(config, "_inicfg"):  # pytest 8
        return config._get_override_ini_value(name) or config.inicfg.get(name)
    setting = config._inicfg.get(name)
    return None if setting is None else setting.value


def append_failure_to_last_line(config: pytest.Config, text: str) -> None:
    """Add `text` after the counts on pytest's last line, and make that line red."""
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    if build_line := getattr(reporter, "build_summary_stats_line", None):
        part = text, {"red": True, "bold": True}
        reporter.build_summary_stats_line = lambda: ([*build_line()[0], part], "red")


@_wrap_private_api
def load_config_file(path: Path) -> dict[str, object]:
    """Return pytest's settings in `path`, or {} if the file has no table for pytest."""
    settings = sys.modules["_pytest.config.findpaths"].load_config_dict_from_file(path) or {}
    return {key: getattr(setting, "value", setting) for key, setting in settings.items()}


@_wrap_private_api
def list_undeclared_ini_keys(config: Any) -> list[str]:
    return list(config._get_unknown_ini_keys())


@_wrap_private_api
def get_ini_help(config: Any) -> dict[str, str]:
    """Map each declared or set ini key to its help text, or to "" if it is undeclared here."""
    declared = {name: spec[0] for name, spec in config._parser._inidict.items()}
    return dict.fromkeys(list_undeclared_ini_keys(config), "") | declared


@_wrap_private_api
def override_ini(config: Any, name: str, value: object) -> None:
    config._inicache[name] = value


@_wrap_private_api
def accept_unknown_ini_keys(config: Any) -> None:
    # read it first, to detect its removal
    config._get_unknown_ini_keys = config._get_unknown_ini_keys and set


@_wrap_private_api
def accept_option(parser: Any, *names: str) -> None:
    """Declare an ignored option. The public API rejects lowercase short names."""
    parser.getgroup("sandbox")._addoption(*names, help="ignored in a sandbox")


def set_program_name(parser: Any, name: str) -> None:
    if hasattr(parser, "optparser"):  # pytest 8 names it after sys.argv
        parser.optparser.prog = name


@_wrap_private_api
def get_cache_directory(config: pytest.Config) -> str | None:
    if not config.pluginmanager.has_plugin("cacheprovider"):
        return None
    return str(pytest.Cache.cache_dir_from_config(config, _ispytest=True))


@_wrap_private_api
def create_cache_directory(config: pytest.Config) -> None:
    """Create the cache directory through pytest, which adds .gitignore only on creation."""
    cache = pytest.Cache(Path(get_cache_directory(config) or ""), config, _ispytest=True)
    with contextlib.suppress(OSError):
        cache._ensure_cache_dir_and_supporting_files()


def list_implementers(config: pytest.Config, hook_name: str, builtin: bool) -> list[object]:
    """Return the built-in (or all other) plugins that implement `hook_name`, in call order."""
    plugins = {
        id(impl.plugin): impl.plugin
        for impl in reversed(getattr(config.hook, hook_name).get_hookimpls())
        if impl.function.__module__.startswith("_pytest.") == builtin
    }
    return list(plugins.values())


def is_conftest(config: pytest.Config, plugin: object) -> bool:
    """Return True if `plugin` comes from the project rather than an installed package."""
    installed = config.pluginmanager.list_plugin_distinfo()
    packages = {getattr(module, "__name__", "").partition(".")[0] for module, _ in installed}
    return get_module_name(plugin).partition(".")[0] not in packages


def get_module_name(plugin: object) -> str:
    return getattr(plugin, "__name__", None) or type(plugin).__module__


def flatten_lines(results: Sequence[str | Iterable[str]]) -> list[str]:
    """Flatten the results of a hook such as pytest_report_header, in pytest's print order."""
    groups = ([result] if isinstance(result, str) else result for result in reversed(results))
    return [str(line) for group in groups for line in group]


@_wrap_private_api
def disable_hooks(config: pytest.Config, plugin: object, *, keep_header: bool = True) -> None:
    """Remove `plugin`'s hook implementations, but keep it registered."""
    for hook in config.pluginmanager.get_hookcallers(plugin) or ():
        if hook.name != "pytest_report_header" or not keep_header:
            hook._remove_plugin(plugin)


def wrap_hook(implementation: Any, wrap: Callable[[Any], Any]) -> None:
    implementation.function = functools.wraps(implementation.function)(
        wrap(implementation.function)
    )


@_wrap_private_api
def get_option_attributes(config: pytest.Config, flag: str) -> dict[str, Any]:
    """Return `takes_text` and `help` for `flag`, or {} if no loaded plugin declares it."""
    parser = config._parser
    for group in (*parser._groups, parser._anonymous):
        for option in (candidate for candidate in group.options if flag in candidate.names()):
            attrs = option.attrs()
            is_switch = str(attrs.get("action")).startswith(("store_", "count"))  # pytest 8
            return {
                "takes_text": not (is_switch or attrs.get("nargs") == 0 or attrs.get("choices"))
                and attrs.get("type") not in (int, float),
                "help": attrs.get("help") or "",
            }
    return {}


@_wrap_private_api
def create_mark(name: str, args: list[Any], kwargs: dict[str, Any]) -> pytest.Mark:
    """Create a mark. The public API would check `name` against the host's markers."""
    return pytest.Mark(name, tuple(args), kwargs, _ispytest=True)


def create_base_temp(config: pytest.Config) -> None:
    """Create the --basetemp directory. The first call empties it."""
    if factory := getattr(config, "_tmp_path_factory", None):
        factory.getbasetemp()


@_wrap_private_api
def use_nested_base_temp(config: pytest.Config, get_name: Callable[[], str]) -> None:
    """Use subdirectory `get_name()` of the default basetemp, unless --basetemp is set."""
    factory: Any = getattr(config, "_tmp_path_factory", None)
    if not factory or factory._given_basetemp:
        return
    original = factory.getbasetemp

    def get_nested_base_temp() -> Any:
        if not factory._basetemp:
            (nested := original() / get_name()).mkdir(mode=0o700)
            factory._basetemp = nested
        return factory._basetemp

    factory.getbasetemp = get_nested_base_temp


def restore_subtest_arguments(report: Any, data: dict[str, Any]) -> None:
    """Restore a subtest's kwargs, which are already strings that pytest has quoted again."""
    if context := data.get("_subtest.context"):
        kwargs = {name: str(value) for name, value in context["kwargs"].items()}
        object.__setattr__(report.context, "kwargs", kwargs)


def start_reporter(reporter: Any, session: pytest.Session) -> None:
    """Set the session and start time on a silenced terminal reporter, for plugins to read."""
    option = session.config.option
    no_header, option.no_header = option.no_header, True
    pytest.TerminalReporter.pytest_sessionstart(reporter, session)
    option.no_header = no_header


@contextlib.contextmanager
def redirect_terminal(config: pytest.Config, file: Any) -> Iterator[None]:
    writer = config.get_terminal_writer()
    original, writer._file = get_terminal_file(config), file
    try:
        yield
    finally:
        writer._file = original


@_wrap_private_api
def get_terminal_file(config: pytest.Config) -> TextIO:
    return config.get_terminal_writer()._file


def set_interrupt_location(config: pytest.Config, file: str, line: int) -> None:
    """Report Ctrl-C at the test's `file` and `line`, instead of in the host's event loop."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if memo := getattr(reporter, "_keyboardinterrupt_memo", None):
        memo.reprcrash.path, memo.reprcrash.lineno = file, line


@_wrap_private_api
def report_unraisable_garbage(config: pytest.Config) -> None:
    """Collect garbage and report unraisable exceptions, as pytest does at exit."""
    if module := config.pluginmanager.get_plugin("unraisableexception"):
        gc.collect()
        module.collect_unraisable(config)


def has_fixtures(plugin: object) -> bool:
    members = (inspect.getattr_static(plugin, name, None) for name in dir(plugin))
    return any(type(member).__name__ == "FixtureFunctionDefinition" for member in members)


@_wrap_private_api
def tear_down_for(item: pytest.Item, next_item: pytest.Item | None) -> pytest.TestReport | None:
    """Tear down fixtures that `next_item` does not share. Return a failure report for `item`."""
    state = item.session._setupstate
    if not state.stack:
        return None
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(next_item),
            "teardown",
            reraise=(pytest.exit.Exception, KeyboardInterrupt),
        )
    if call.excinfo is None:
        return None
    report = pytest.TestReport.from_item_and_call(item, call)
    return report if report.failed else None


@_wrap_private_api
def tear_down_all(session: pytest.Session) -> None:
    session._setupstate.teardown_exact(None)


def undo_failure(session: pytest.Session, report: pytest.TestReport) -> None:
    session.testsfailed -= 1
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (failed := reporter.stats.get("failed")):
        failed[:] = (other for other in failed if other is not report)
        if not failed:
            del reporter.stats["failed"]


def keep_saved_ids(config: pytest.Config) -> None:
    """Keep the test ids saved for --nf, which a host that collects nothing would overwrite."""
    if plugin := config.pluginmanager.get_plugin("nfplugin"):
        config.pluginmanager.unregister(plugin)


def get_stepwise_state(config: pytest.Config) -> object:
    """Return the state that --stepwise computed from the collection."""
    if not (plugin := config.pluginmanager.get_plugin("stepwiseplugin")):
        return None
    plugin.pytest_sessionfinish()
    return config.cache.get(_STEPWISE_KEY, None)


@_wrap_private_api
def adopt_stepwise_state(config: pytest.Config, state: object) -> None:
    if plugin := config.pluginmanager.get_plugin("stepwiseplugin"):
        config.cache.set(_STEPWISE_KEY, state)
        plugin.cached_info = plugin._load_cached_info()


@_wrap_private_api
def get_junit_writer(config: pytest.Config) -> Any:
    module = sys.modules.get("_pytest.junitxml")
    return module and config.stash.get(module.xml_key, None)


def get_junit_suite_properties(config: pytest.Config) -> list[tuple[str, str]]:
    writer = get_junit_writer(config)
    return [(str(name), str(value)) for name, value in writer.global_properties] if writer else []


def add_junit_suite_properties(config: pytest.Config, properties: Iterable[Any]) -> None:
    if writer := get_junit_writer(config):
        for name, value in properties:
            if (str(name), str(value)) not in writer.global_properties:
                writer.add_global_property(str(name), str(value))


@_wrap_private_api
def pop_junit_attributes(config: pytest.Config, report: pytest.TestReport) -> dict[str, str]:
    """Return and clear the record_xml_attribute values, a worker's only node reporters."""
    writer = get_junit_writer(config)
    if not writer or not writer.node_reporters:
        return {}
    attributes = {
        str(name): str(value) for name, value in writer.node_reporter(report).attrs.items()
    }
    writer.node_reporters.clear()
    return attributes


def set_junit_attributes(
    config: pytest.Config, report: pytest.TestReport, attributes: dict[str, str]
) -> None:
    if writer := get_junit_writer(config):
        for name, value in attributes.items():
            if re.fullmatch(r"[A-Za-z_][\w.-]*", name):  # it is written out unescaped
                writer.node_reporter(report).add_attribute(name, value)


@_wrap_private_api
def get_log_file(config: pytest.Config) -> TextIO:
    plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    return plugin.log_file_handler.stream  # type: ignore[no-any-return]
