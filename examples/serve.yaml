# A Ray Serve config: TOOLJIG_API_KEY=... serve run examples/serve.yaml
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: tooljig
    import_path: server.ray.application:build
    args:
      flags: [ibm-granite/granite-4.0-350m, --device, cuda]
    deployments:
      - name: Replica
        num_replicas: auto
        autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 32}
