# Serves gpt-oss on port 8000, with the API key in the file `api-key` beside this one. See docs/container.md.
name: gptoss

services:
  gptoss:
    image: localhost/gptoss:latest
    pull_policy: never
    restart: unless-stopped
    ports:
      - "8000:8000"
    environment:
      GPTOSS_MODEL_NAME: ${GPTOSS_MODEL_NAME:-gpt-oss-20b}
      GPTOSS_SERVER_API_KEY_FILE: /run/secrets/api-key
    secrets:
      - api-key
    volumes:
      - data:/var/lib/gptoss
      # To use the models that vLLM, SGLang or `hf download` have fetched:
      # - ~/.cache/huggingface:/huggingface:ro
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
    # Weights that the GPU reads in place are locked in memory.
    ulimits:
      memlock: -1
    # This covers service.drain and cache.save_time, which Docker's own 10 seconds would cut short.
    stop_grace_period: 45s
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

secrets:
  api-key:
    file: ./api-key

volumes:
  data:
