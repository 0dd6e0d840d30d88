"""Every use of a private name of torch's. After upgrading torch, these are the files to check."""
