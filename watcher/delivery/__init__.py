"""From the journal to the hook and back: the queue, the policy and the workers."""
