ARG BASE
FROM $BASE
RUN { command -v nft && command -v python3; } || \
    { apt-get update && apt-get install -y --no-install-recommends nftables python3 && rm -rf /var/lib/apt/lists; }
COPY gate.py /gate.py
USER root
ENTRYPOINT []
