FROM python:3.15-slim

COPY pyproject.toml README.md /src/
COPY gateway /src/gateway
RUN pip install --no-cache-dir "/src[postgres]" && rm -r /src
RUN mkdir /config /data && echo "upstreams: []" > /config/gateway.yaml
RUN useradd --uid 10001 --home-dir /data rotagate && chown rotagate: /data

USER 10001
WORKDIR /data
VOLUME /data
ENV ROTAGATE_STATE=/data/state.db
EXPOSE 8899 8900 8901

# http.client pays no heed to proxy variables, which may point at this very gateway.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "from http.client import HTTPConnection; c = HTTPConnection('127.0.0.1', 8901, timeout=4); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]

# It refuses to listen on all interfaces without ROTAGATE_PASSWORD.
ENTRYPOINT ["rotagate", "serve", "--listen", "0.0.0.0:8899"]
CMD ["--config", "/config/gateway.yaml"]
