/** The worker's end of keeper.sh. */
import { randomBytes } from 'node:crypto';
import { closeSync, constants, openSync, rmSync, writeSync } from 'node:fs';
import { Socket } from 'node:net';
import { join } from 'node:path';
import { codeOf } from '../../../core/errors';
import { nullIfMissing } from '../../../system/files';
import { runProgram } from '../../../system/programs';
import type { Channel } from '../runner';

const { O_NONBLOCK, O_RDONLY, O_RDWR, O_WRONLY } = constants;

export const makePipes = (...paths: string[]): Promise<string> =>
  runProgram(['mkfifo', '-m', '600', '--', ...paths]);

/** Whether a keeper is listening. Its end of the pipe closes before the kernel kills the sandbox's other processes. */
export function tellKeeper(control: string, request = ''): boolean {
  let fd: number;
  try {
    fd = openSync(join(control, 'requests'), O_WRONLY | O_NONBLOCK);
  } catch (error) {
    if (codeOf(error) !== 'ENXIO') nullIfMissing(error);
    return false;
  }
  try {
    writeSync(fd, request);
    return true;
  } finally {
    closeSync(fd);
  }
}

export async function pipeChannel(control: string, user: string): Promise<Channel> {
  if (user.includes('\n')) throw new Error(`unable to find user ${user}`);
  const id = randomBytes(8).toString('hex');
  const pathOf = (stream: string): string => join(control, `${id}.${stream}`);
  const paths = ['in', 'out', 'err'].map(pathOf);
  await makePipes(...paths);
  // Opened for reading too, since a pipe cannot be opened for writing alone until the runner has its end.
  const stdin = new Socket({ fd: openSync(pathOf('in'), O_RDWR | O_NONBLOCK), readable: false });
  const reader = (stream: string): Socket =>
    new Socket({ fd: openSync(pathOf(stream), O_RDONLY | O_NONBLOCK), writable: false });
  const [stdout, stderr] = [reader('out'), reader('err')];
  const close = (): void => {
    for (const stream of [stdin, stdout, stderr]) stream.destroy();
    for (const path of paths) rmSync(path, { force: true });
  };
  try {
    if (!tellKeeper(control, `${id} ${user}\n`)) throw new Error('its first process is gone');
  } catch (error) {
    close();
    throw error;
  }
  return { stdin, stdout, stderr, close };
}
