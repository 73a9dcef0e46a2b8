"""Tests the rules against machine descriptions written independently of rules and profiles."""

import json
import os
from pathlib import Path

import pytest

from pytest_sandbox import detect
from pytest_sandbox.detection.rules import RULES
from pytest_sandbox.simulation import catalog, markers

CASES = json.loads((Path(__file__).parents[2] / "fixtures/detection_cases.json").read_text())
DMI = "/sys/class/dmi/id/"
OVERLAY_ROOT = {"/proc/self/mountinfo": "9 8 0:6 / / rw - overlay overlay rw"}
DOCKER = {"/.dockerenv": "", "/proc/1/cgroup": "0::/"} | OVERLAY_ROOT
HOSTNAME_MOUNT = {"/proc/self/mountinfo": "9 8 8:2 /data/1/hostname /etc/hostname rw - ext4 a rw"}
KERNEL_THREAD = {"/proc/2/comm": "kthreadd"}
ID = "0123456789abcdef" * 4


@pytest.mark.parametrize("case", CASES["cases"], ids=lambda case: case["id"])
def test_oracle(fs, monkeypatch, fake_provider, case):
    # On pyfakefs's empty disk, so that what is unlisted is really absent.
    fake_provider(
        "none",
        env=case["env"],
        files=dict.fromkeys(catalog.load_environment(["none"]).files) | case["files"],
        dirs=case["dirs"],
        user=case.get("user"),
    )
    result = detect()
    assert result.provider == case["expect"]["provider"]
    assert not set(result.layers) & set(case["expect"]["not"])


def test_every_provider_profile(each_provider):
    result = detect()
    assert result.provider == result.layers[0] == each_provider.provider
    assert result.confidence in ("high", "medium")


def test_every_lookalike(each_lookalike):
    result = detect(network=True)
    assert (result.provider, result.confidence) == ("unknown", "low")
    assert each_lookalike.resembles not in result.layers


def test_every_rule_has_a_profile_of_its_name(fake_provider):
    for rule in RULES:
        fake_provider(rule.name)
        assert detect().layers[0] == rule.name


def test_every_variable_that_a_rule_reads_is_removed_by_simulations():
    signals = " & ".join(
        signal for rule in RULES for signal in rule.high + rule.medium + rule.unless
    )
    names = {test.partition("$")[2].partition("=")[0] for test in signals.split(" & ")}
    assert {name for name in names if not markers.is_marker_variable(name)} == {"", "HOME"}


@pytest.mark.parametrize(
    ("env", "files", "layers"),
    [
        ({}, {"/run/e2b/.E2B_SANDBOX": "true"}, "e2b"),
        ({}, {"/run/e2b/.E2B_SANDBOX": "false"} | DOCKER, "docker"),
        ({"E2B_SANDBOX": " TRUE\r\n"}, {}, "e2b"),
        ({"E2B_SANDBOX_ID": "i1"}, {}, ""),
        ({"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": "i1", "ENVD_REF": "1"}, {}, "e2b"),
        ({}, {"/etc/cubesandbox-envd-ref": "1", "/run/e2b/.E2B_SANDBOX": "true"}, "cubesandbox"),
        ({"VERCEL": "1", "AWS_LAMBDA_FUNCTION_NAME": "f"}, {}, "vercel aws-lambda"),
        ({"VERCEL": "0"}, {}, ""),
        ({"MODAL_CLOUD_PROVIDER": "AWS"}, {}, "modal"),
        ({"FLY_APP_NAME": "app"}, {}, "fly.io"),
        ({"FLY_APP_NAME": " "}, {}, ""),
        ({}, {".replit": ""} | DOCKER, "replit docker"),
        ({"SANDBOX_URL": "https://a-3000.csb.app/"}, {}, "codesandbox"),
        ({"SANDBOX_URL": "https://csb.app.example.com/codesandbox.io"}, {}, ""),
        ({"SANDBOX_URL": "https://notcsb.app"}, {}, ""),
        ({"CLOUD_RUN_WORKER_POOL": "pool"}, {}, "cloud-run"),
        ({"FUNCTION_TARGET": "main"}, {}, ""),
        ({"LAMBDA_TASK_ROOT": "/var/task"}, DOCKER, "docker"),
        ({"JENKINS_URL": "https://ci", "BUILD_ID": "1"}, DOCKER, "docker jenkins"),
        ({"BUILD_NUMBER": "1", "BUILD_TAG": "v1"}, {}, ""),
        ({"CIRCLECI": "false", "BUILDKITE": "false", "TF_BUILD": "False"}, {}, ""),
        ({"CODEBUILD_BUILD_ID": "a:1", "LAMBDA_TASK_ROOT": "/"}, {}, "aws-codebuild aws-lambda"),
        ({"GAE_SERVICE": "default", "GAE_INSTANCE": "aef-1"}, DOCKER, "app-engine docker"),
        ({"CONTAINER_APP_JOB_EXECUTION_NAME": "a-1"}, {}, "azure-container-apps"),
        ({"KAGGLE_KERNEL_RUN_TYPE": "Batch", "COLAB_RELEASE_TAG": "r"}, {}, "kaggle"),
        ({"DB_CLUSTER_ID": "my-database"}, {}, ""),
        ({}, {"/opt/ml/config/processingjobconfig.json": "{}"}, "sagemaker"),
        ({"container": "oci"}, {}, ""),
        ({}, DOCKER | KERNEL_THREAD, ""),  # a live image
        ({}, DOCKER | KERNEL_THREAD | HOSTNAME_MOUNT, "docker"),  # --pid=host
        ({}, {"/.dockerenv": ""} | HOSTNAME_MOUNT, "docker"),  # systemd as pid 1
        ({}, {"/.dockerenv": "", "/proc/self/mountinfo": None}, ""),
        ({"DYNO": "web.1"}, DOCKER, "docker"),
        ({"DYNO": "web.1", "GIT_REV": "a", "HEROKU_APP_ID": "1"}, DOCKER, "heroku docker"),
        ({"GITEA_ACTIONS": "true", "GITHUB_ACTIONS": "true"}, DOCKER, "docker gitea-actions"),
        ({"FORGEJO_ACTIONS": "true", "GITEA_ACTIONS": "true"}, {}, "forgejo-actions"),
        ({"DEPOT_JOB_URL": "https://depot.dev/a", "GITHUB_ACTIONS": "true"}, {}, "depot-ci"),
        ({"FLY_MACHINE_ID": "1", "GITHUB_ACTIONS": "true"}, {}, "fly.io github-actions"),
        ({"AWS_LAMBDA_FUNCTION_NAME": "f", "GITLAB_CI": "true"}, {}, "gitlab-ci"),
        ({"K_SERVICE": "a", "KUBERNETES_SERVICE_HOST": "a", "TELEPRESENCE_ROOT": "/a"}, {}, ""),
        ({"KUBERNETES_SERVICE_HOST": "a", "MIRRORD_LAYER_INTPROXY_ADDR": "a"}, {}, ""),
        ({"WEBSITE_SITE_NAME": "a", "FUNCTIONS_CORETOOLS_ENVIRONMENT": "true"}, {}, ""),
        ({"NETLIFY": "true", "NETLIFY_DEV": "true"}, {}, ""),
        ({}, {"/run/.containerenv": ""} | DOCKER, "podman"),
        ({}, {"/run/systemd/container": "lxc\n"} | DOCKER, "lxc"),
        ({"KUBERNETES_SERVICE_HOST": "10.0.0.1"}, {"/run/.containerenv": ""}, "kubernetes"),
        ({}, {"/proc/1/cgroup": f"1:cpu:/kubepods/pod1/cri-containerd-{ID}.scope"}, "kubernetes"),
        ({}, DOCKER | {"/proc/1/cgroup": "1:cpu:/kubepods/pod1"}, "kubernetes docker"),
        ({}, {"/proc/self/cgroup": f"0::/system.slice/docker-{ID}.scope"}, "docker"),
        ({}, {"/proc/self/cgroup": "0::/system.slice/containerd.service"}, ""),
        (
            {},
            {"/proc/self/mountinfo": "9 8 8:2 /docker/containers/1/hosts /etc/hosts rw"},
            "docker",
        ),
        ({}, {"/proc/sys/kernel/osrelease": "4.4.0-19041-Microsoft"} | DOCKER, "docker wsl"),
        ({}, {"/proc/sys/kernel/osrelease": "4.4.0"}, ""),
        ({}, {"/sys/hypervisor/uuid": "EC2E1916\n", DMI + "sys_vendor": "Xen"}, "aws"),
        ({"GITHUB_ACTIONS": "true"}, {DMI + "sys_vendor": "Hetzner\r\n"}, "hetzner github-actions"),
        ({"GITLAB_CI": "true"}, {DMI + "sys_vendor": "QEMU"}, "gitlab-ci qemu"),
    ],
)
def test_layers(fake_provider, env, files, layers):
    fake_provider("none", env=env, files=files)
    assert detect().layers == tuple(layers.split())


@pytest.mark.parametrize(
    ("user", "dirs", "provider"),
    [
        ("daytona", [], "daytona"),
        ("dev", ["/home/daytona", "~/.daytona"], "daytona"),
        ("dev", ["/home/daytona"], "unknown"),
    ],
)
def test_daytona_needs_two_of_three(fake_provider, user, dirs, provider):
    fake_provider("none", user=user, dirs=dirs)
    assert (detect().provider, detect().confidence != "high") == (provider, True)


@pytest.mark.parametrize(
    ("profile", "method", "details"),
    [
        ("vercel", "env", {"runtime": "serverless", "environment": "production", "region": "iad1"}),
        ("vercel-build", "env", {"runtime": "build", "environment": "preview"}),
        ("vercel-sandbox", "filesystem", {"runtime": "sandbox"}),
        (
            "modal-sandbox",
            "env",
            {"type": "sandbox", "cloud_provider": "aws", "region": "us-east-1"},
        ),
        ("fly.io", "env", {"region": "ams", "memory_mb": "256"}),
        ("e2b-files-only", "filesystem", {}),
        ("aws", "dmi", {"instance_type": "m6i.large"}),
    ],
)
def test_details(fake_provider, profile, method, details):
    fake_provider(profile)
    assert (detect().method, detect().metadata) == (method, details)


def test_identifiers_come_only_on_request(each_provider):
    plain = detect(network=True)
    full = detect(network=True, identifiers=True).metadata
    assert plain.metadata.items() <= full.items()
    text = repr(plain) + repr(plain.resource_attributes())
    assert not [word for word in ("xample", "XAMPLE", "0123", "0000-", "12345") if word in text]


def test_identifiers(fake_provider):
    fake_provider("e2b")
    assert detect(identifiers=True).metadata["sandbox_id"] == os.environ["E2B_SANDBOX_ID"]
