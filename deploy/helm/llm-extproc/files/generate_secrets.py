"""Gives a Secret a random value for each key that it lacks. Arguments: NAMESPACE SECRET KEY...

An init container runs this where Helm could not see the cluster, and so could not keep earlier values.
The keys that the Secret has are also its variables, so it needs no rights once all are there.
"""

import os
import secrets
import sys
from http import HTTPStatus

from kubernetes import client, config

namespace, name, *keys = sys.argv[1:]
config.load_config()
api = client.CoreV1Api()
missing = [key for key in keys if key not in os.environ]
while missing:
    try:
        stored = api.read_namespaced_secret(name, namespace)
        missing = [key for key in missing if key not in (stored.data or {})]
        if missing:
            # The version makes the patch fail if another replica has come first.
            version = {"resourceVersion": stored.metadata.resource_version}
            values = {key: secrets.token_hex(20) for key in missing}
            api.patch_namespaced_secret(name, namespace, {"metadata": version, "stringData": values})
    except client.ApiException as error:
        if error.status == HTTPStatus.FORBIDDEN:
            sys.exit(
                f"The Secret {name} lacks {' and '.join(missing)}. Add what it lacks, set the chart's"
                " adminToken and bundledValkey.password, or let this pod `get` and `patch` that Secret."
            )
        if error.status != HTTPStatus.CONFLICT:
            raise
