"""What makes `import accelerate` lead to this package."""
