"""Gives a Secret a random value for each key that it lacks. Arguments: NAMESPACE SECRET KEY...

An init container runs this where Helm could not see the cluster, and so could not keep earlier values.
"""

import secrets
import sys
from http import HTTPStatus

from kubernetes import client, config

namespace, name, *keys = sys.argv[1:]
config.load_config()
api = client.CoreV1Api()
while True:
    stored = api.read_namespaced_secret(name, namespace)
    missing = {key: secrets.token_hex(20) for key in keys if key not in (stored.data or {})}
    if not missing:
        break
    # The version makes the patch fail if another replica has come first.
    patch = {"metadata": {"resourceVersion": stored.metadata.resource_version}, "stringData": missing}
    try:
        api.patch_namespaced_secret(name, namespace, patch)
    except client.ApiException as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
