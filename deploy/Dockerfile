# From the repository's root: docker build -f deploy/Dockerfile -t seamline .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY proxy proxy
# For a smaller image, name only those you use: --build-arg EXTRAS=postgres
ARG EXTRAS=redis,postgres,otel,aws,google,azure
RUN python -m venv /opt/seamline && /opt/seamline/bin/pip install --no-cache-dir ".[$EXTRAS]"

# The load generator, for the Compose profile.
FROM build AS bench
RUN /opt/seamline/bin/pip install --no-cache-dir '.[bench]'
COPY bench bench
USER 10001
ENTRYPOINT ["/opt/seamline/bin/python", "-m", "bench"]

FROM python:3.11-slim
COPY --from=build /opt/seamline /opt/seamline
ENV PATH=/opt/seamline/bin:$PATH SEAMLINE_HOST=0.0.0.0
USER 10001
EXPOSE 8790
ENTRYPOINT ["seamline"]
CMD ["serve"]
