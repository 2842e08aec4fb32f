/** A network of the sandbox's own, through slirp4netns: it reaches what the host does, but for the host's loopback. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, constants, openSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import type { Readable } from 'node:stream';
import { readText } from '../../../system/files';
import { isAlive, stampOf, type ProcessStamp } from '../../../system/processes';
import { findProgram, mayAccess } from '../../../system/programs';

/** slirp4netns passes what is sent here to the host's resolver. */
const NAME_SERVER = 'nameserver 10.0.2.3';

export const hasOwnNetwork = (): boolean =>
  findProgram('slirp4netns') !== undefined && mayAccess(constants.R_OK | constants.W_OK)('/dev/net/tun');

export function resolverConfig(): string {
  const hosts = readText('/etc/resolv.conf') ?? '';
  return hasOwnNetwork() ? `${NAME_SERVER}\n${hosts.replace(/^nameserver\b.*\n?/gm, '')}` : hosts;
}

/** Joins a sandbox to the outside. `processes` end with its keeper, and the process that this starts ends with that. */
export async function startNetwork(
  dir: string,
  control: string,
  processes: ProcessStamp[],
): Promise<ProcessStamp> {
  const namespaceOf = (pid: number | 'self'): string => readlinkSync(`/proc/${pid}/ns/net`);
  const keeper = processes.filter(isAlive).findLast(({ pid }) => namespaceOf(pid) !== namespaceOf('self'));
  const lifeline = openSync(join(control, 'lifeline'), constants.O_RDONLY | constants.O_NONBLOCK);
  const log = openSync(join(dir, 'network.log'), 'w');
  try {
    // Never --enable-sandbox: as root, version 1.2 unmounts the host's shared mounts with it.
    const options = ['--configure', '--mtu=65520', '--disable-host-loopback', '--enable-seccomp'];
    const child = spawn(
      'slirp4netns',
      [...options, '--exit-fd=3', '--ready-fd=4', String(keeper?.pid), 'tap0'],
      {
        cwd: '/',
        env: { PATH: process.env.PATH },
        detached: true,
        stdio: ['ignore', log, log, lifeline, 'pipe'],
      },
    );
    child.unref();
    const ready = child.stdio[4] as Readable;
    const isUp = await Promise.race([
      once(ready, 'data').then(() => true),
      once(child, 'exit').then(() => false),
    ]);
    ready.destroy();
    if (!isUp)
      throw new Error(`slirp4netns did not start: ${readText(join(dir, 'network.log'))?.trim() ?? ''}`);
    return stampOf(child.pid ?? 0);
  } finally {
    closeSync(lifeline);
    closeSync(log);
  }
}
