# When metrics.jsonl is enough.
{}
