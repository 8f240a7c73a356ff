"""Requests in the shapes that Claude Code and Codex send, with short prompts of our own."""

_SHELL_ARGUMENTS = {
    "type": "object",
    "properties": {"command": {"type": "string"}, "priority": {"type": "integer"}},
    "required": ["command"],
}

CLAUDE_CODE = {
    "path": "/v1/messages?beta=true",
    "headers": {
        "anthropic-version": "2023-06-01",
        "anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14",
        "user-agent": "claude-cli/2.1.0 (external, cli)",
        "x-app": "cli",
        "x-claude-code-session-id": "6f1d1c9e-1d0b-4a53-9d7e-0d3f1f6a2b11",
        "x-stainless-retry-count": "0",
    },
    "body": {
        "system": [
            {
                "type": "text",
                "text": "x-anthropic-billing-header: cc_version=2.1.0; cch=1a2b3;",
            },
            {"type": "text", "text": "You help with code.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "List the files."}]}],
        "tools": [{"name": "Bash", "description": "Runs a command.", "input_schema": _SHELL_ARGUMENTS}],
        "metadata": {"user_id": "user_1_account__session_6f1d1c9e"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "max_tokens": 8,
        "stream": True,
    },
}

CODEX = {
    "path": "/v1/responses",
    "headers": {
        "accept": "text/event-stream",
        "originator": "codex_cli_rs",
        "session_id": "0199a213-81c0-7800-8aa1-bbab2a035a53",
        "x-client-request-id": "0199a213-81c0-7800-8aa1-bbab2a035a53",
    },
    "body": {
        "instructions": "You help with code.",
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]}],
        "tools": [{"type": "function", "name": "shell", "strict": False, "parameters": _SHELL_ARGUMENTS}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "include": [],
        "prompt_cache_key": "0199a213-81c0-7800-8aa1-bbab2a035a53",
        "max_output_tokens": 16,  # not Codex's own: it keeps a small model from running on
        "store": False,
        "stream": True,
    },
}

AGENTS = {"Claude Code": CLAUDE_CODE, "Codex": CODEX}
