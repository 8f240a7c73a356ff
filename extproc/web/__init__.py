"""The HTTP listeners: the admin API, the console, and the Files and Batch API."""
