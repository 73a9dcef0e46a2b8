"""Code shared by the providers that obtain machines from a service. See docs/providers.md.

`provider` implements the Provider protocol over one `service.CloudAPI` per SDK. `pool` acquires and
releases machines. `lease` is one run's exclusive use of a machine. `reconnect` maintains a
`reliable_stream` over the service's command stream.

In the machine, `relay` is the remote end of that stream, and `inner_sandbox` confines the tests so
that the machine can be reused.
"""
