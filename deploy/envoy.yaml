# One listener in front of the scorer replicas and the bridges. See docs/deployment.md.
# Start each bridge with --upstream set to this listener, and give Envoy and the scorers the same
# SCORER_PROXY_SECRET in their environment.
admin:
  address: {socket_address: {address: 127.0.0.1, port_value: 9901}}

static_resources:
  listeners:
    - name: public
      address: {socket_address: {address: 0.0.0.0, port_value: 8080}}
      # A body larger than this buffer would silently not be retried.
      per_connection_buffer_limit_bytes: 4194304
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: public
                # Every caller counts as external, so none can set retries by x-envoy-* headers.
                use_remote_address: true
                preserve_external_request_id: true
                normalize_path: true
                # Deadlines are the scorer's and the caller's. Envoy's own would cut long calls.
                stream_idle_timeout: 0s
                request_headers_timeout: 30s
                local_reply_config:
                  mappers:
                    - filter:
                        status_code_filter:
                          comparison: {op: GE, value: {default_value: 502, runtime_key: unused}}
                      headers_to_add:
                        - header: {key: retry-after, value: "1"}
                  body_format:  # Clients of each JSON format find their fields here.
                    json_format:
                      object: error
                      message: "%LOCAL_REPLY_BODY%"
                      type: proxy_error
                      code: "%RESPONSE_CODE%"
                      error: {type: proxy_error, message: "%LOCAL_REPLY_BODY%"}
                      detail: {error_type: proxy_error, message: "%LOCAL_REPLY_BODY%"}
                route_config:
                  virtual_hosts:
                    - name: all
                      domains: ["*"]
                      response_headers_to_add:
                        - header: {key: x-request-id, value: "%REQ(x-request-id)%"}
                          append_action: ADD_IF_ABSENT
                      routes:
                        - match:
                            prefix: /
                            grpc: {}
                            headers: [{name: x-scorer-affinity, present_match: true}]
                          # All attempts at a call carry one stamp, so they are charged once. A call
                          # from a bridge has a stamp already, and the scorer takes the first.
                          request_headers_to_add: &add_stamp
                            - header: &stamp
                                key: x-scorer-call
                                value: "%ENVIRONMENT(SCORER_PROXY_SECRET)%:%UNIQUE_ID%"
                          route:
                            cluster: scorers_by_affinity
                            hash_policy: [{header: {header_name: x-scorer-affinity}}]
                            timeout: 0s
                            # Not RESOURCE_EXHAUSTED: a 429 or 529 is for the caller to wait out.
                            retry_policy: &retry_grpc
                              retry_on: connect-failure,refused-stream,reset,unavailable,cancelled
                              num_retries: 2
                              host_selection_retry_max_attempts: 20
                              retry_host_predicate: &another_host
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                        - match: {prefix: /, grpc: {}}
                          request_headers_to_add: *add_stamp
                          route: {cluster: scorers, timeout: 0s, retry_policy: *retry_grpc}
                        # Only these paths are public; a bridge also serves /metrics.
                        - match:
                            safe_regex:
                              regex: '/(health|docs|openapi\.json|(v1|openai|assets)/.*)?'
                          request_headers_to_add:
                            - {header: *stamp, append_action: OVERWRITE_IF_EXISTS_OR_ADD}
                          route:
                            cluster: bridges
                            timeout: 0s
                            retry_policy:  # Only where no response came, whatever its status.
                              retry_on: connect-failure,reset
                              num_retries: 2
                              host_selection_retry_max_attempts: 20
                              retry_host_predicate: *another_host
                        - match: {prefix: /}
                          direct_response: {status: 404, body: {inline_string: no such path}}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    # One entry for each attempt. A full scan would send every retry back to the idle replica that
    # has just refused it. Given no hash, the ring picks at random, and never the same one twice.
    - name: scorers
      lb_policy: CLUSTER_PROVIDED
      cluster_type:
        name: envoy.clusters.composite
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.clusters.composite.v3.ClusterConfig
          clusters: [{name: scorers_by_load}, {name: scorers_by_affinity}, {name: scorers_by_affinity}]
      # When a replica dies, all of its calls are retried at once. The default allows three.
      # The bounds are above the scorers' own, whose refusal says when to come back.
      circuit_breakers: &room
        thresholds:
          - {max_retries: 65536, max_requests: 65536, max_connections: 4096, max_pending_requests: 65536}

    - name: scorers_by_load
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.least_request
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest
                # By default Envoy compares two at random, and can draw the same one twice.
                selection_method: FULL_SCAN
      connect_timeout: 1s
      load_assignment:
        cluster_name: scorers_by_load
        endpoints: &scorers
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: scorer-1, port_value: 50051}}}
              - endpoint: {address: {socket_address: {address: scorer-2, port_value: 50051}}}
      typed_extension_protocol_options: &http2
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # A replica that freezes or drops off the network sends no reset of its own.
              connection_keepalive: {interval: 2s, timeout: 10s}
      health_checks: &grpc_health
        - grpc_health_check: {}
          interval: 0.5s
          no_traffic_interval: 0.5s
          timeout: 5s
          healthy_threshold: 1
          unhealthy_threshold: 2
      common_lb_config: &heed_health
        # Otherwise, with most hosts unhealthy, Envoy would send them traffic anyway.
        healthy_panic_threshold: {value: 0}
        # Otherwise a replica gets no calls for its first healthy second: a gap in a rolling restart.
        update_merge_window: 0s
      circuit_breakers: *room

    - name: scorers_by_affinity
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      lb_policy: RING_HASH
      connect_timeout: 1s
      load_assignment: {cluster_name: scorers_by_affinity, endpoints: *scorers}
      typed_extension_protocol_options: *http2
      health_checks: *grpc_health
      common_lb_config: *heed_health
      circuit_breakers: *room

    - name: bridges
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      lb_policy: LEAST_REQUEST  # Of two at random, which lets a retry find another bridge.
      connect_timeout: 1s
      load_assignment:
        cluster_name: bridges
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: bridge, port_value: 8000}}}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          common_http_protocol_options: {idle_timeout: 60s}
      upstream_connection_options:
        tcp_keepalive: {keepalive_time: 5, keepalive_interval: 2, keepalive_probes: 5}
      # Not /health, which speaks for the scorers.
      health_checks:
        - tcp_health_check: {}
          interval: 0.5s
          no_traffic_interval: 0.5s
          timeout: 5s
          healthy_threshold: 1
          unhealthy_threshold: 2
          reuse_connection: false
      common_lb_config: *heed_health
      circuit_breakers: *room
