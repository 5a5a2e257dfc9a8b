"""Faults for the real server: pass one as `running_server(wrap=...)`."""

import asyncio
import json
import random


def intercepting(handle, route="/v1/completions"):
    """`await handle(body, app)` sees each completion request, and may answer with (status, JSON)."""

    def wrap(app):
        async def wrapped(scope, receive, send):
            if scope["type"] != "http" or scope["path"] != route:
                return await app(scope, receive, send)
            messages = [await receive()]
            while messages[-1].get("more_body"):
                messages.append(await receive())
            if messages[-1]["type"] != "http.request":
                return None
            answer = await handle(json.loads(b"".join(message["body"] for message in messages)), app)
            if answer is None:

                async def replay():
                    return messages.pop(0) if messages else await receive()

                return await app(scope, replay, send)
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": answer[0], "headers": headers})
            return await send({"type": "http.response.body", "body": json.dumps(answer[1]).encode()})

        return wrapped

    return wrap


def delaying(seed, longest=0.02):
    """Answers in an order of its own, which differs from one run to the next."""
    generator = random.Random(seed)

    async def delay(body, app):
        await asyncio.sleep(longest * generator.random() ** 3)

    return intercepting(delay)


def error(status, message="injected"):
    return status, {"error": {"message": message}}
