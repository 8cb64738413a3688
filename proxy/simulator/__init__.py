"""A strict stand-in for the Messages API, as Anthropic, Bedrock and Vertex serve it, and for the two OpenAI formats.

It judges the repairs, so it imports nothing from the rest of the package. docs/simulator.md says what it knows.
"""
