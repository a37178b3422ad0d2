#!/bin/sh
# One tool call with curl.
curl --silent --fail-with-body "${OPENAI_BASE_URL:-http://127.0.0.1:8000/v1}/chat/completions" \
  -H "Authorization: Bearer ${OPENAI_API_KEY:-unused}" -H 'Content-Type: application/json' -d '{
  "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
  "temperature": 0,
  "tools": [{"type": "function", "function": {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
  }}]
}'
