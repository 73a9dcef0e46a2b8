"""The variables and paths that identify the real machine. Every simulation removes them.

The lists also cover what third-party detectors and cloud SDKs read.
"""

import os
import re
from functools import cache

PLAIN_USER = "user"

_PREFIXES = """AKS_ ALIBABA_CLOUD_ APPSETTING_ APPTAINER_ AWS_ AZURE_ BITBUCKET_ BUILDKITE
    BUILD_BUILD BUILD_DEFINITION BUILD_REPOSITORY_ BUILD_SOURCE CF_INSTANCE_ CF_PAGES CIRCLE CI_
    CLOUDSDK_ CLOUD_RUN_ CODEBUILD_ CODESANDBOX CODESPACE COLAB_ CONTAINER_APP_ CSB_ DATABRICKS_
    DAYTONA_ DOKKU_ DRONE E2B_ ECS_ ENVD_ FLY_ FORGEJO_ FUNCTIONS_ FUNCTION_ GAE_ GCE_ GCLOUD_ GCP_
    GITEA_ GITHUB_ GITLAB_ GITPOD_ GOOGLE_ HEROKU_ HUDSON_ IDENTITY_ JENKINS_ KAGGLE_ KUBERNETES_ K_
    LAMBDA_ LOCALSTACK_RUNTIME_ MIRRORD_ MODAL_ MSI_ NETLIFY NOW_ RAILWAY_ RENDER_ REPLIT_ REPL_
    RUNNER_ SAGEMAKER_ SINGULARITY_ SM_CHANNEL SM_HP SM_INPUT_ SM_NUM_ SM_OUTPUT_ SYSTEM_JOB
    SYSTEM_PULLREQUEST_ SYSTEM_TEAM TEAMCITY_ TELEPRESENCE_ TRAINING_JOB_ TRAVIS VCAP_ VERCEL
    WEBSITE_ WORKERS_CI WSL_"""
_NAMES = """ACT AGENT_OS APPVEYOR BUILD_ID BUILD_NUMBER BUILD_TAG BUILD_URL CI CLUSTER_RESOURCE_ID
    CONTINUOUS_INTEGRATION DB_CLUSTER_ID DB_IS_DRIVER DEPOT_JOB_URL DISABLE_PROVIDER_DETECTION DYNO
    EXECUTOR_NUMBER FORCE_PROVIDER GIT_REV HOSTNAME IMDS_ENDPOINT IN_RAILWAY_SHELL IS_LOCAL
    IS_OFFLINE IS_PULL_REQUEST JOB_NAME JOB_URL KUBECONFIG LOCALSTACK_HOSTNAME MEMORY_LIMIT
    NODE_NAME NO_GCE_CHECK PRIMARY_REGION REGION_NAME RENDER RUN_ID SANDBOX_URL SEMAPHORE
    SM_CURRENT_HOST SM_HOSTS SM_MODEL_DIR SM_TRAINING_ENV SPACE_AUTHOR_NAME SPACE_HOST SPACE_ID
    SPACE_REPO_NAME SPACE_TITLE SYSTEM SYSTEM_ACCESSTOKEN TF_BUILD container"""

#: Each is hidden together with everything below it.
PATHS = """/.dockerenv /.dockerinit /.e2b /.fly /etc/cubesandbox-envd-ref /etc/heroku
    /etc/kubernetes/aks-cluster-metadata /opt/ml/config /opt/ml/input/config /opt/ml/metadata
    /proc/2/comm /proc/gvisor /proc/vz /proc/xen /run/.containerenv /run/WSL /run/cloud-init
    /run/e2b /run/host/container-manager /run/secrets/eks.amazonaws.com /run/secrets/kubernetes.io
    /run/systemd/container /sys/class/dmi /sys/devices/virtual/dmi /sys/firmware/dmi /sys/hypervisor
    /usr/local/bin/daytona /var/colab /var/elasticbeanstalk/xray /var/lib/cloud /var/lib/waagent
    ./.replit ./replit.nix ~/.aws ~/.azure ~/.boto ~/.config/gcloud ~/.databrickscfg ~/.daytona
    ~/.kaggle ~/.kube""".split()  # noqa: SIM905
if os.name == "nt" and "APPDATA" in os.environ:
    PATHS.append(os.path.join(os.environ["APPDATA"], "gcloud"))

#: True during an in-process simulation, so that removed variables are not reported as denials.
are_removed = False


def is_marker_variable(name: str) -> bool:
    return _compile_variable_pattern().fullmatch(name) is not None


@cache
def _compile_variable_pattern() -> re.Pattern[str]:
    # A proxy would divert the calls to the simulated metadata service.
    proxies = "(?i:(http|https|all|no)_proxy)"
    names = [*(f"{prefix}.*" for prefix in _PREFIXES.split()), *_NAMES.split(), proxies]
    return re.compile("|".join(names), re.IGNORECASE if os.name == "nt" else 0)


def is_marker_account() -> bool:
    """Return True if the home path identifies a provider.

    It holds the project, so cannot be hidden.
    """
    return os.path.expanduser("~") in ("/home/daytona", "/home/vercel-sandbox", "/vercel")
