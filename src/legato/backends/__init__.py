"""The devices that run programs. No backend imports another."""
