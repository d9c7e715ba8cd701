"""Self-signed certificates for the loopback address."""

import subprocess


def self_signed(folder, name="server", password=None):
    """The files of a new certificate and of its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    command += f" -passout pass:{password}" if password else " -nodes"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key
