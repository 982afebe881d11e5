# One image for the API and for a worker. A worker installs its Python environment into its cache for the first job.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --locked --release && cp target/release/tuneryd /tuneryd

FROM python:3.12-slim-bookworm
# curl is for the health checks. Triton compiles its GPU kernels' launchers with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home tunery \
    && install -d -o tunery -g tunery /var/lib/tunery /var/cache/tunery
COPY --from=build /tuneryd /usr/local/bin/tuneryd
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["tuneryd"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
