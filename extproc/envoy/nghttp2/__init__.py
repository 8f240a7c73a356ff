"""The second transport: gRPC served from the event loop itself. HTTP/2 and HPACK are libnghttp2's."""
