"""A pod for each sandbox, in a Kubernetes cluster. See docs/providers.md."""

from pytest_sandbox.providers.kubernetes.provider import KubernetesProvider

PROVIDER = KubernetesProvider()
