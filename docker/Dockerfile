# From the repository's root: docker build -f docker/Dockerfile -t varved:0.1.0 .

# Not the slim image: librdkafka and OpenSSL are built from source, with g++, make and perl.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/build/target,sharing=locked \
    cargo build --release --locked \
    && install --strip target/release/varved /usr/local/bin/varved

FROM debian:bookworm-slim
LABEL org.opencontainers.image.title="varved" \
      org.opencontainers.image.description="Turns Debezium change streams in Kafka into Apache Hudi tables" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/varved /usr/local/bin/
COPY LICENSE /usr/share/doc/varved/
# The last command fails the build if the binary needs a library that this stage lacks.
RUN groupadd --gid 10001 varved \
    && useradd --no-log-init --uid 10001 --gid varved --home-dir /var/lib/varved --shell /usr/sbin/nologin varved \
    && install -d -o varved -g varved /var/lib/varved \
    && varved --version

# As a number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/varved
# The health check needs the HTTP server, whatever the config says. On this address the status needs a login: set
# VARVED_HTTP__TOKEN or the config's `http.token`.
ENV VARVED_HTTP__LISTEN=0.0.0.0:8480
EXPOSE 8480
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["varved", "health"]
ENTRYPOINT ["varved"]
CMD ["run", "--config", "/etc/varved/varved.toml"]
