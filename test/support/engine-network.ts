/** Servers of a test's own, inside the network of a private engine. */
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { tempDir } from './tasks';

/** Set by .ci/with-sandboxes, whose engine has a network of its own: 192.0.2.0/24 is on its loopback, and .53 is its resolver. */
export const enginePid = process.env.TRIALFLOW_TEST_ENGINE_PID;

/** Runs Node in the network of a process, until it is killed or the test ends. The program prints once it listens. */
export async function serveBeside(pid: string | number, args: string[]) {
  const leave = 'data:text/javascript,process.stdin.on("end", () => process.exit()).resume()';
  const child = spawn(
    'nsenter',
    [`--net=/proc/${pid}/ns/net`, process.execPath, '--import', leave, ...args],
    {
      stdio: ['pipe', 'pipe', 'inherit'],
    },
  );
  await Promise.race([once(child.stdout, 'data'), once(child, 'exit')]);
  if (child.exitCode !== null) throw new Error(`A test's server exited with ${child.exitCode}`);
  return child;
}

/** A file with a key, and a certificate for 127.0.0.1 that it signed. */
export function makeCertificate() {
  const pem = join(tempDir(), 'both.pem');
  const subject = ['-subj', '/CN=test', '-addext', 'subjectAltName=IP:127.0.0.1'];
  const args = ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', ...subject, '-keyout', pem, '-out', pem];
  execFileSync('openssl', args, { stdio: 'ignore' });
  return pem;
}
