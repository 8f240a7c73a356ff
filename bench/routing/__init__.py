"""The routing benchmark. Its model servers are modelled, not real."""
