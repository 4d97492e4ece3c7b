"""Every risky use of torch's private API."""
