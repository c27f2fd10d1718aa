ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
# Naming the target keeps the flag away from build scripts and macros, which cannot be static.
RUN target="$(rustc --print host-tuple)" \
 && RUSTFLAGS="-C target-feature=+crt-static" \
    cargo build --release --locked --bin kruhd --bin kruh --target "$target" \
 && mkdir -p /out/data \
 && cp "target/$target/release/kruhd" "target/$target/release/kruh" /out/

FROM scratch
COPY --from=build /out/kruhd /out/kruh /usr/local/bin/
COPY --from=build --chown=65532:65532 /out/data /data
# `kruh import -` keeps its input in a temporary file.
COPY --from=build --chown=65532:65532 /out/data /tmp
USER 65532:65532
ENV KRUH_DATA_DIR=/data KRUH_LISTEN=0.0.0.0:7400 KRUH_HTTP=0.0.0.0:7480
VOLUME /data
EXPOSE 7400 7480
ENTRYPOINT ["kruhd"]
