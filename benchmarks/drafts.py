"""Decodes the same greedy replies with drafts and without, and checks that they are the same.

It needs a real model with a chat template. The limit is the gain if drafted rows cost nothing.
"""

from itertools import islice
from pathlib import Path

import click

import ds4run

CODE = """\
def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError("expected three fields in each line")
            orders.append({"customer": fields[0], "item": fields[1], "price": float(fields[2])})
    return orders


def total_by_customer(orders):
    totals = {}
    for order in orders:
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0.0) + order["price"]
    return totals


def print_report(totals):
    for customer in sorted(totals):
        print(f"{customer:<20} {totals[customer]:>10.2f}")
"""
EDITS = {
    "rename": "Rename the function load_orders to read_orders.",
    "type hints": "Add type hints to each function.",
    "separator": "Change the separator from a comma to a semicolon.",
}
TURN_TOKENS = 10
TASKS = {
    **{
        f"edit: {name}": f"```python\n{CODE}```\n\n{edit} Answer with the whole code alone."
        for name, edit in EDITS.items()
    },
    "prose: explain": "Explain how a jet engine works.",
    "prose: story": "Write a short story about a lighthouse keeper.",
}


def replies_in_turns(sessions, prompt, tokens):
    """Each session's text and stats. They take turns, so that a busy machine slows all alike."""
    for session in sessions:
        session.reset()
    before, texts = [session.stats for session in sessions], [""] * len(sessions)
    messages = [{"role": "user", "content": prompt}]
    replies = [session.chat(messages, tokens, temperature=0) for session in sessions]
    for _ in range(0, tokens, TURN_TOKENS):
        for index, reply in enumerate(replies):
            texts[index] += "".join(chunk.text for chunk in islice(reply, TURN_TOKENS))
    return texts, [session.stats - own for session, own in zip(sessions, before, strict=True)]


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--device", default="auto", show_default=True)
@click.option("--tokens", default=200, show_default=True, help="The most in a reply.")
@click.option("--rounds", default=3, show_default=True, help="That of the median gain is shown.")
def main(model, device, tokens, rounds):
    with (
        ds4run.Session(model, device, 2048, draft="none", deterministic=True) as plain,
        ds4run.Session(model, device, 2048, deterministic=True) as drafting,
    ):
        print(
            "| Task | No drafts, tokens/s | Drafts, tokens/s | Gain | Drafted | Accepted | Limit |"
        )
        for name, prompt in TASKS.items():
            speeds = []
            for _ in range(rounds):
                texts, both = replies_in_turns((plain, drafting), prompt, tokens)
                if texts[0] != texts[1]:
                    raise click.ClickException(f"Drafts changed the reply to {name!r}.")
                speeds.append([each.decode_tokens / each.decode_seconds for each in both])
            slow, fast = sorted(speeds, key=lambda pair: pair[1] / pair[0])[rounds // 2]
            tokens_in_all, accepted = both[1].decode_tokens, both[1].accepted_tokens
            limit = tokens_in_all / (tokens_in_all - accepted)
            counts = f"{both[1].drafted_tokens} | {accepted} | {limit:.2f}"
            print(
                f"| {name} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f} | {counts} |", flush=True
            )


if __name__ == "__main__":
    main()
