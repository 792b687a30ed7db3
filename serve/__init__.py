"""The gateway, the replicas and the pipeline that puts a model into service."""
