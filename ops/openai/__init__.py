"""OpenAI's protocol without a transport: a request's JSON in, and a reply or its chunks out."""
