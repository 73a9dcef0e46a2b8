"""The signals that identify each provider. docs/signals.md is generated from this table.

A signal is one or more tests joined by " & ". A test is a source, which must be present, or
`source=pattern|pattern`, which one of its lines must match (`*` is a wildcard; case is ignored).
"!" negates a test. The sources:

    $NAME            a variable that is not empty     user      the account's name
    /a, ~/a, ./a     a file or a directory            cgroup    those of pid 1 and this process
    dmi:field        a file in /sys/class/dmi/id      mounts    this process's own mountinfo lines
    host:$NAME       the host of a URL                manager   the container manager's name
    empty:$NAME      a variable that is set and empty
    layer            the name or kind of another rule that matches

A detail is the first of its sources that is present, or, given as a table, the first value whose
signal holds.
"""

PLATFORM = "platform"
CONTAINER = "container"
CLOUD = "cloud"
CI = "ci"
KERNEL = "kernel"
HYPERVISOR = "hypervisor"
#: The order of layers. Within a kind, higher confidence comes first, then the order in RULES.
KINDS = (PLATFORM, CONTAINER, CLOUD, CI, KERNEL, HYPERVISOR)
NEVER_THE_PROVIDER = (KERNEL, HYPERVISOR)

Details = dict[str, str | dict[str, str]]


class Rule:
    """Detects one layer. Signals are separated by ";", and a match in `unless` vetoes the rule."""

    def __init__(
        self,
        name: str,
        kind: str,
        high: str,
        medium: str = "",
        *,
        unless: str = "",
        details: Details | None = None,
        identifiers: Details | None = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self.high, self.medium, self.unless = (
            [signal.strip() for signal in signals.split(";") if signal]
            for signals in (high, medium, unless)
        )
        self.details = details or {}
        self.identifiers = identifiers or {}


_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_E2B_FLAG = "/run/e2b/.E2B_SANDBOX"
# CubeSandbox's base image runs E2B's daemon, which sets E2B's flags but no sandbox id.
_CUBE_IMAGE = "/etc/cubesandbox-envd-ref"
_NOT_CUBE_IMAGE = f"!{_CUBE_IMAGE} & !$ENVD_REF"
_SAGEMAKER_NOTEBOOK = "/opt/ml/metadata/resource-metadata.json"
_AZURE_SITE: Details = {"site_name": "$WEBSITE_SITE_NAME", "instance_id": "$WEBSITE_INSTANCE_ID"}
_LOCAL_ECS_URI = "*/v3|*/v4|*/v3/containers/*"
_CORE_TOOLS = "$FUNCTIONS_CORETOOLS_ENVIRONMENT=true"
# `docker export` keeps /.dockerenv, and systemd derives its container manager from that file.
# Both are stale if nothing of a running container is present and something of a host is.
_NO_RUNNING_CONTAINER = (
    "!$container=docker & !mounts=* /etc/hostname *|* /etc/hosts *|*/docker/*|*/io.containerd.*"
    " & !cgroup=*/docker/*|*/docker-*.scope*|*containerd*"
)
_HOST_SIGNALS = (
    "mounts & !mounts=* - overlay *",
    "/proc/1/cgroup=*:/init.scope & !manager=docker",
    "/proc/2/comm=kthreadd",
    "/run/WSL",
    "$WSL_DISTRO_NAME",
)

RULES = (
    Rule(
        "cubesandbox",
        PLATFORM,
        "dmi:sys_vendor=Cube Hypervisor; dmi:product_name=cube-hypervisor;"
        "dmi:bios_vendor=cube-hypervisor",
        f"{_CUBE_IMAGE} & /proc/cmdline=*root=/dev/pmem0*;"
        f"{_CUBE_IMAGE} & {_E2B_FLAG}=true & !{_E2B_FLAG}_ID & !$E2B_SANDBOX_ID & !layer=container",
    ),
    Rule(
        "e2b",
        PLATFORM,
        f"$E2B_SANDBOX=true & $E2B_SANDBOX_ID; $E2B_SANDBOX=true & {_NOT_CUBE_IMAGE};"
        f"{_E2B_FLAG}=true & {_E2B_FLAG}_ID; {_E2B_FLAG} & !{_E2B_FLAG}=false & {_NOT_CUBE_IMAGE}",
        f"/.e2b=BUILD_ID=* & !{_E2B_FLAG}=false & !layer=container",
        unless="$E2B_SANDBOX=false; layer=cubesandbox",
        identifiers={
            "sandbox_id": f"$E2B_SANDBOX_ID {_E2B_FLAG}_ID",
            "template_id": "$E2B_TEMPLATE_ID /run/e2b/.E2B_TEMPLATE_ID",
            "team_id": "$E2B_TEAM_ID",
        },
    ),
    Rule(
        "vercel",
        PLATFORM,
        "$VERCEL=1",
        "user=vercel-sandbox & /vercel/sandbox; user=ubuntu & $HOME=/vercel",
        unless="$VERCEL_ENV=development; $VERCEL_REGION=dev1; empty:$VERCEL_URL",
        details={
            "runtime": {
                "serverless": "$LAMBDA_TASK_ROOT; $VERCEL_REGION & !$CI & !$VERCEL_SANDBOX",
                "sandbox": "$VERCEL_SANDBOX; user=vercel-sandbox; user=ubuntu & $HOME=/vercel",
                "build": "$CI=1; $NOW_BUILDER",
                "static": "$VERCEL",
            },
            "environment": "$VERCEL_ENV",
            "region": "$VERCEL_REGION",
        },
        identifiers={"deployment_id": "$VERCEL_DEPLOYMENT_ID", "url": "$VERCEL_URL"},
    ),
    Rule(
        "modal",
        PLATFORM,
        "$MODAL_IS_REMOTE=1; $MODAL_CLOUD_PROVIDER; $MODAL_TASK_ID",
        "$MODAL_SANDBOX_ID",
        details={
            "type": {"sandbox": "$MODAL_SANDBOX_ID", "function": "!$MODAL_SANDBOX_ID"},
            "cloud_provider": {
                "aws": "$MODAL_CLOUD_PROVIDER=*AWS",
                "gcp": "$MODAL_CLOUD_PROVIDER=*GCP",
                "oracle": "$MODAL_CLOUD_PROVIDER=*OCI",
                "azure": "$MODAL_CLOUD_PROVIDER=*AZURE",
            },
            "region": "$MODAL_REGION",
        },
        identifiers={"sandbox_id": "$MODAL_SANDBOX_ID", "task_id": "$MODAL_TASK_ID"},
    ),
    Rule(
        "daytona",
        PLATFORM,
        "$DAYTONA_SANDBOX_ID",
        "user=daytona & /home/daytona; user=daytona & ~/.daytona; /home/daytona & ~/.daytona",
        details={"region": "$DAYTONA_REGION_ID"},
        identifiers={"sandbox_id": "$DAYTONA_SANDBOX_ID", "snapshot": "$DAYTONA_SANDBOX_SNAPSHOT"},
    ),
    Rule(
        "replit",
        PLATFORM,
        "$REPL_ID; $REPL_SLUG",
        "$REPLIT_DB_URL; ./.replit & layer=container; ./replit.nix & layer=container",
        identifiers={"repl_id": "$REPL_ID", "slug": "$REPL_SLUG", "owner": "$REPL_OWNER"},
    ),
    Rule(
        "codesandbox",
        PLATFORM,
        "$CODESANDBOX_HOST; $CSB_BASE_PREVIEW_HOST; $CODESANDBOX_SSE & !$CODESANDBOX_SSE=false|0;"
        "host:$SANDBOX_URL=csb.app|*.csb.app|codesandbox.io|*.codesandbox.io",
        identifiers={"host": "$CODESANDBOX_HOST"},
    ),
    Rule(
        "github-codespaces",
        PLATFORM,
        "$CODESPACES=true",
        "$CODESPACE_NAME & !$CODESPACES",
        identifiers={"name": "$CODESPACE_NAME", "repository": "$GITHUB_REPOSITORY"},
    ),
    Rule(
        "gitpod",
        PLATFORM,
        "$GITPOD_WORKSPACE_ID; $GITPOD_WORKSPACE_URL",
        identifiers={"workspace_id": "$GITPOD_WORKSPACE_ID"},
    ),
    Rule(
        "kaggle", PLATFORM, "$KAGGLE_KERNEL_RUN_TYPE", details={"type": "$KAGGLE_KERNEL_RUN_TYPE"}
    ),
    Rule(
        "colab",
        PLATFORM,
        "$COLAB_RELEASE_TAG; /var/colab/hostname",
        unless="layer=kaggle",  # Kaggle's image is built on Colab's
        details={"release": "$COLAB_RELEASE_TAG"},
    ),
    Rule(
        "databricks",
        PLATFORM,
        "$DATABRICKS_RUNTIME_VERSION",
        "$DB_CLUSTER_ID & $DB_IS_DRIVER; $DATABRICKS_APP_NAME & $DATABRICKS_APP_PORT",
        details={"runtime": "$DATABRICKS_RUNTIME_VERSION"},
        identifiers={"cluster_id": "$DB_CLUSTER_ID"},
    ),
    Rule(
        "sagemaker",
        PLATFORM,
        f"$TRAINING_JOB_ARN=arn:*:sagemaker:*; {_SAGEMAKER_NOTEBOOK};"
        "/opt/ml/config/processingjobconfig.json",
        "$SM_TRAINING_ENV; /opt/ml/input/config/resourceconfig.json",  # local mode has them too
        details={
            "type": {
                "training": "$TRAINING_JOB_ARN; $SM_TRAINING_ENV",
                "processing": "/opt/ml/config/processingjobconfig.json",
                "notebook": _SAGEMAKER_NOTEBOOK,
            },
            "region": "$AWS_REGION",
        },
        identifiers={"job_name": "$TRAINING_JOB_NAME"},
    ),
    Rule(
        "huggingface-spaces",
        PLATFORM,
        "$SPACE_ID & $SPACE_AUTHOR_NAME; $SPACE_ID & $SYSTEM=spaces; $SPACE_HOST=*.hf.space*",
        identifiers={"space_id": "$SPACE_ID"},
    ),
    Rule(
        "cloud-foundry",
        PLATFORM,
        "$CF_INSTANCE_GUID; $VCAP_APPLICATION & $CF_INSTANCE_INDEX",
        "$VCAP_APPLICATION & $CF_INSTANCE_IP; $VCAP_APPLICATION & user=vcap",
        identifiers={"instance_id": "$CF_INSTANCE_GUID"},
    ),
    Rule(
        "fly.io",
        PLATFORM,
        "$FLY_MACHINE_ID; $FLY_ALLOC_ID; $FLY_APP_NAME & !layer=ci; /.fly/api",
        "$FLY_REGION & !layer=ci",  # deployment jobs set the target's name and region
        details={"region": "$FLY_REGION", "memory_mb": "$FLY_VM_MEMORY_MB"},
        identifiers={"app_name": "$FLY_APP_NAME", "machine_id": "$FLY_MACHINE_ID $FLY_ALLOC_ID"},
    ),
    Rule(
        "railway",
        PLATFORM,
        "$RAILWAY_REPLICA_ID; $RAILWAY_DEPLOYMENT_ID; $RAILWAY_ENVIRONMENT",
        "$RAILWAY_ENVIRONMENT_NAME; $RAILWAY_ENVIRONMENT_ID; $RAILWAY_PROJECT_ID;"
        "$RAILWAY_SERVICE_ID",
        unless="$IN_RAILWAY_SHELL; layer=ci & !$RAILWAY_REPLICA_ID & !$RAILWAY_DEPLOYMENT_ID",
        details={
            "environment": "$RAILWAY_ENVIRONMENT_NAME $RAILWAY_ENVIRONMENT",
            "region": "$RAILWAY_REPLICA_REGION",
        },
        identifiers={"project_id": "$RAILWAY_PROJECT_ID", "service_id": "$RAILWAY_SERVICE_ID"},
    ),
    Rule(
        "render",
        PLATFORM,
        "$RENDER=true",
        "$RENDER_SERVICE_ID & !$RENDER",
        identifiers={"service_id": "$RENDER_SERVICE_ID", "service_name": "$RENDER_SERVICE_NAME"},
    ),
    Rule(
        "dokku",
        PLATFORM,
        "$DYNO & $DOKKU_APP_TYPE; $DYNO & $DOKKU_APP_RESTORE; $DYNO & $DOKKU_PROXY_PORT",
        "$DYNO=*.* & $GIT_REV & layer=docker & !$HEROKU_APP_ID & !/etc/heroku/dyno",
        identifiers={"dyno": "$DYNO"},
    ),
    Rule(
        "heroku",
        PLATFORM,
        # Dokku sets DYNO too, always in a Docker container.
        "$DYNO=*.* & !layer=docker; $DYNO & $HEROKU_APP_ID; $DYNO & /etc/heroku/dyno",
        "$DYNO=*-*-*",  # the Fir generation
        unless="layer=dokku",
        identifiers={"app_id": "$HEROKU_APP_ID", "dyno": "$DYNO"},
    ),
    Rule(
        "netlify",
        PLATFORM,
        "$NETLIFY=true",
        unless="$NETLIFY_LOCAL & !$NETLIFY_LOCAL=false; $NETLIFY_DEV=true",
    ),
    Rule("cloudflare-pages", PLATFORM, "$CF_PAGES=1"),
    Rule(
        "aws-codebuild",
        PLATFORM,  # not CI: it runs on ECS or Lambda, which would then be the answer
        "$CODEBUILD_BUILD_ARN; $CODEBUILD_BUILD_ID",
        unless="$CODEBUILD_BUILD_ID=local:*",
        details={"region": "$AWS_REGION"},
        identifiers={"build_id": "$CODEBUILD_BUILD_ID"},
    ),
    Rule(
        "aws-lambda",
        PLATFORM,
        "$AWS_LAMBDA_FUNCTION_NAME & !layer=ci; $AWS_LAMBDA_RUNTIME_API;"
        "$AWS_EXECUTION_ENV=AWS_Lambda_*",
        "$LAMBDA_TASK_ROOT & !layer=container",  # Lambda's base images set it under Docker too
        unless="$AWS_SAM_LOCAL=true; $AWS_LAMBDA_LOG_STREAM_NAME=$LATEST; $LOCALSTACK_RUNTIME_ID;"
        "$LOCALSTACK_HOSTNAME; $IS_OFFLINE=true & !$AWS_LAMBDA_INITIALIZATION_TYPE;"
        "$IS_LOCAL=true & !$AWS_LAMBDA_INITIALIZATION_TYPE",
        details={"region": "$AWS_REGION", "memory_mb": "$AWS_LAMBDA_FUNCTION_MEMORY_SIZE"},
        identifiers={"function_name": "$AWS_LAMBDA_FUNCTION_NAME"},
    ),
    Rule(
        "aws-ecs",
        PLATFORM,
        "$ECS_CONTAINER_METADATA_URI_V4; $ECS_CONTAINER_METADATA_URI; $AWS_EXECUTION_ENV=AWS_ECS_*",
        # ECS ends the URI with the container's id. Its local endpoints do not.
        unless=f"$ECS_CONTAINER_METADATA_URI={_LOCAL_ECS_URI};"
        f"$ECS_CONTAINER_METADATA_URI_V4={_LOCAL_ECS_URI}",
        details={
            "launch_type": {
                "fargate": "$AWS_EXECUTION_ENV=*FARGATE",
                "ec2": "$AWS_EXECUTION_ENV=*EC2",
            },
            "region": "$AWS_REGION",
        },
    ),
    Rule(
        "app-engine",
        PLATFORM,
        "$GAE_ENV=standard; $GAE_SERVICE & $GAE_INSTANCE",
        unless="$GAE_ENV=localdev; $GAE_APPLICATION=dev~*",
        details={
            "type": {"standard": "$GAE_ENV=standard", "flexible": "$GAE_INSTANCE"},
            "runtime": "$GAE_RUNTIME",
            "memory_mb": "$GAE_MEMORY_MB",
        },
        identifiers={"service_name": "$GAE_SERVICE", "instance_id": "$GAE_INSTANCE"},
    ),
    Rule(
        "cloud-run",
        PLATFORM,
        "$K_SERVICE & $K_REVISION; $K_SERVICE & $K_CONFIGURATION; $CLOUD_RUN_JOB;"
        "$CLOUD_RUN_EXECUTION; $CLOUD_RUN_WORKER_POOL",
        "$K_SERVICE",
        # Knative and Firebase's emulator set the same variables.
        unless="layer=kubernetes; $KUBERNETES_SERVICE_HOST; $FUNCTIONS_EMULATOR=true",
        details={
            "type": {
                "job": "$CLOUD_RUN_JOB; $CLOUD_RUN_EXECUTION",
                "worker-pool": "$CLOUD_RUN_WORKER_POOL",
                "function": "$FUNCTION_TARGET",
                "service": "$K_SERVICE",
            }
        },
        identifiers={"service_name": "$K_SERVICE $CLOUD_RUN_JOB $CLOUD_RUN_WORKER_POOL"},
    ),
    Rule(
        "azure-container-apps",
        PLATFORM,
        "$CONTAINER_APP_NAME & $CONTAINER_APP_REVISION; $CONTAINER_APP_REPLICA_NAME;"
        "$CONTAINER_APP_JOB_EXECUTION_NAME",
        details={"type": {"job": "$CONTAINER_APP_JOB_NAME", "app": "$CONTAINER_APP_NAME"}},
        identifiers={"app_name": "$CONTAINER_APP_NAME $CONTAINER_APP_JOB_NAME"},
    ),
    Rule(
        "azure-functions",
        PLATFORM,
        "$FUNCTIONS_WORKER_RUNTIME & $WEBSITE_SITE_NAME;"
        "$FUNCTIONS_WORKER_RUNTIME & $WEBSITE_INSTANCE_ID",
        unless=_CORE_TOOLS,
        details={"region": "$REGION_NAME", "runtime": "$FUNCTIONS_WORKER_RUNTIME"},
        identifiers=_AZURE_SITE,
    ),
    Rule(
        "azure-app-service",
        PLATFORM,
        "$WEBSITE_SITE_NAME; $WEBSITE_INSTANCE_ID",
        unless=f"layer=azure-functions; {_CORE_TOOLS}",
        details={"region": "$REGION_NAME"},
        identifiers=_AZURE_SITE,
    ),
    Rule(
        "kubernetes",
        CONTAINER,
        f"$KUBERNETES_SERVICE_HOST; {_SERVICE_ACCOUNT}",
        "cgroup=*kubepods*; mounts=*/kubelet/pods/*",
        # These copy a pod's variables to a process on a developer's machine.
        unless="$TELEPRESENCE_INTERCEPT_ID; $TELEPRESENCE_ROOT; $MIRRORD_LAYER_INTPROXY_ADDR",
        identifiers={"namespace": f"{_SERVICE_ACCOUNT}/namespace"},
    ),
    Rule(
        "podman",
        CONTAINER,
        # CRI-O writes the same file and uses the same storage.
        "$container=podman; manager=podman; /run/.containerenv & !layer=kubernetes",
        "cgroup=*/libpod-* & !cgroup=*/libpod-conmon-*;"
        "mounts=*/overlay-containers/* & !layer=kubernetes",
    ),
    Rule(
        "lxc",
        CONTAINER,
        "$container=lxc|lxc-libvirt; manager=lxc|lxc-libvirt",
        "cgroup=*/lxc/*|*/lxc.payload* & !/.dockerenv",
    ),
    Rule("apptainer", CONTAINER, "$APPTAINER_CONTAINER; $SINGULARITY_CONTAINER"),
    Rule("systemd-nspawn", CONTAINER, "$container=systemd-nspawn; manager=systemd-nspawn"),
    Rule(
        "docker",
        CONTAINER,
        "$container=docker; /.dockerenv; manager=docker",
        "cgroup=*/docker/*|*/docker-*.scope*|*/containerd/*|*/containerd.service/*"
        "|*containerd-*.scope* & !layer=kubernetes;"
        "mounts=*/docker/containers/*|*/docker/overlay2/*|*/io.containerd.* & !layer=kubernetes",
        unless="layer=podman|lxc|apptainer|systemd-nspawn;"  # /.dockerenv gets baked into images
        + ";".join(f"{signal} & {_NO_RUNNING_CONTAINER}" for signal in _HOST_SIGNALS),
    ),
    Rule(
        "aws",
        CLOUD,
        "dmi:sys_vendor=Amazon EC2; dmi:bios_vendor=Amazon EC2; dmi:product_name=Amazon EC2;"
        "dmi:bios_version=*.amazon; dmi:product_version=*.amazon",
        # One Xen guest in 4096 has this prefix by chance, so any other firmware overrules it.
        "/sys/hypervisor/uuid=ec2* & !dmi:bios_version & !dmi:product_version;"
        "dmi:board_asset_tag=i-0*",
        details={"instance_type": "dmi:product_name=*.*"},
        identifiers={"instance_id": "dmi:board_asset_tag=i-*"},
    ),
    Rule(
        "gcp",
        CLOUD,
        "dmi:product_name=Google Compute Engine; dmi:sys_vendor=Google Compute Engine;"
        "dmi:product_serial=GoogleCloud-*",
    ),
    Rule("azure", CLOUD, "dmi:chassis_asset_tag=7783-7084-3265-9085-8269-3286-77"),
    Rule("alibaba", CLOUD, "dmi:product_name=Alibaba Cloud ECS; dmi:sys_vendor=Alibaba Cloud"),
    Rule("digitalocean", CLOUD, "dmi:sys_vendor=DigitalOcean"),
    Rule("oracle", CLOUD, "dmi:chassis_asset_tag=OracleCloud.com"),
    Rule("hetzner", CLOUD, "dmi:sys_vendor=Hetzner"),
    Rule("vultr", CLOUD, "dmi:sys_vendor=Vultr"),
    Rule("forgejo-actions", CI, "$FORGEJO_ACTIONS=true", identifiers={"run_id": "$GITHUB_RUN_ID"}),
    Rule(
        "gitea-actions",
        CI,
        "$GITEA_ACTIONS=true",
        unless="layer=forgejo-actions",
        identifiers={"run_id": "$GITHUB_RUN_ID"},
    ),
    Rule("depot-ci", CI, "$DEPOT_JOB_URL", identifiers={"run_id": "$GITHUB_RUN_ID"}),
    Rule(
        "github-actions",
        CI,
        "$GITHUB_ACTIONS & !$GITHUB_ACTIONS=false|0",
        unless="layer=forgejo-actions|gitea-actions|depot-ci; $ACT=true",
        identifiers={"run_id": "$GITHUB_RUN_ID"},
    ),
    Rule("gitlab-ci", CI, "$GITLAB_CI & !$GITLAB_CI=false|0", identifiers={"job_id": "$CI_JOB_ID"}),
    Rule(
        "circleci",
        CI,
        "$CIRCLECI=true|1",
        unless="empty:$CIRCLE_BUILD_NUM",  # `circleci local execute`
        identifiers={"workflow_id": "$CIRCLE_WORKFLOW_ID"},
    ),
    Rule(
        "jenkins",
        CI,
        # Its command-line client reads JENKINS_URL, so that alone does not identify Jenkins.
        "$BUILD_TAG=jenkins-*; $JENKINS_URL & $BUILD_ID; $JENKINS_URL & $BUILD_NUMBER",
        "$JENKINS_HOME & $BUILD_NUMBER",
        identifiers={"build_tag": "$BUILD_TAG"},
    ),
    Rule("buildkite", CI, "$BUILDKITE=true|1", identifiers={"job_id": "$BUILDKITE_JOB_ID"}),
    Rule("azure-pipelines", CI, "$TF_BUILD=true|1", identifiers={"build_id": "$BUILD_BUILDID"}),
    Rule("cloudflare-workers-ci", CI, "$WORKERS_CI=true|1"),
    Rule(
        "gvisor",
        KERNEL,
        "/proc/sys/kernel/osrelease=*gvisor*; /proc/gvisor/kernel_is_gvisor",
        "/proc/version=*Jan 10 *2016*",  # the fixed build date of every gVisor kernel
    ),
    Rule("wsl", KERNEL, "/proc/sys/kernel/osrelease=*microsoft*|*WSL*; /run/WSL; manager=wsl"),
    Rule("vmware", HYPERVISOR, "dmi:sys_vendor=VMware*; dmi:product_name=VMware*"),
    Rule("virtualbox", HYPERVISOR, "dmi:sys_vendor=innotek GmbH; dmi:product_name=VirtualBox"),
    Rule(
        "hyper-v",
        HYPERVISOR,
        "dmi:sys_vendor=Microsoft Corporation & dmi:product_name=Virtual Machine",
    ),
    Rule("xen", HYPERVISOR, "dmi:sys_vendor=Xen; dmi:bios_vendor=Xen; /sys/hypervisor/type=xen"),
    Rule("qemu", HYPERVISOR, "dmi:sys_vendor=QEMU; dmi:product_name=QEMU*|KVM"),
)
