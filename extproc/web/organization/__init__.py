"""OpenAI's admin API, in which a project is a tenant. The types of its official SDK are the contract."""
