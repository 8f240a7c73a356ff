# The keys that cannot go with those of config-with-keys.yaml.
tenantHeader: x-team
routing: {policy: round-robin}
tls: {certFile: tls.crt, keyFile: tls.key}
dataDir: data
