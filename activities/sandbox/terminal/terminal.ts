/** Joins a person's streams to a command or a shell in a sandbox. See terminal.sh. */
import { spawnSync } from 'node:child_process';
import { randomBytes, randomUUID } from 'node:crypto';
import type { Readable, Writable } from 'node:stream';
import type { ReadStream, WriteStream } from 'node:tty';
import { TrialError } from '../../../core/errors';
import { untilAborted } from '../../../system/shared-work';
import { housekeep, insist, type Caller } from '../housekeeping/housekeep';
import type { Channel } from '../runner';
import type { Sandbox } from '../sandbox';
import { bundledScript, quote, quoteAll, sh } from '../shell';
import { receiveOutput, sendInput, sendSize } from './streams';

/** As whom, where and with what a command runs. */
export interface Seat {
  sandbox: Sandbox;
  caller: Caller;
  user: string | undefined;
  cwd: string;
  env: Record<string, string>;
}

export interface Streams {
  stdin: Readable;
  stdout: Writable;
  stderr: Writable;
}

/** One compound command, which bash reads whole before it runs any of it. No variable shows in a list of processes. */
function source({ cwd, env }: Seat, call: string[]): string {
  const exports = Object.entries(env).map(([name, value]) => sh`export ${`${name}=${value}`} 2>/dev/null;`);
  const enter = `enter() { ${exports.join(' ')} cd -- ${quote(cwd)}; }`;
  return `{ ${bundledScript('sandbox/terminal/terminal.sh')}${enter}\n${quoteAll(call)}; exit; }`;
}

const newPath = ({ sandbox }: Seat): string => `${sandbox.paths.state}/shell.${randomUUID()}`;

/** `path` begins the names of its files in the sandbox. Gives the exit code of `call`. */
async function serve(
  seat: Seat,
  path: string,
  call: string[],
  { stdin, stdout, stderr }: Streams,
  attached?: (input: Writable) => void,
): Promise<number> {
  const { sandbox, caller, user } = seat;
  const [word, over] = [randomBytes(16).toString('hex'), new AbortController()];
  const channels: Channel[] = [];
  const attach = async (...words: string[]): Promise<Channel> => {
    const channel = await sandbox.attach(source(seat, words), user);
    channels.push(channel);
    // A channel that has failed shows as output without its mark.
    for (const stream of [channel.stdin, channel.stdout, channel.stderr]) stream.on('error', () => undefined);
    channel.stderr.resume();
    return channel;
  };
  const receive = async (from: Channel, to: Writable): Promise<number> => {
    const code = await receiveOutput(from.stdout, to, word);
    if (code !== undefined) return code;
    await sandbox.assertAlive();
    throw new TrialError('sandbox', 'The connection to the sandbox ended before the command did.');
  };

  await insist(sandbox, caller, 'make a pipe', sh`mkfifo -m 600 -- ${path}.errors`, { user });
  try {
    // A channel's own standard error is for complaints: some back ends drop what does not fit.
    const errors = await attach('send_errors', path);
    const main = await attach('serve', word, path, ...call);
    attached?.(main.stdin);
    // A command need not read its input.
    sendInput(stdin, main.stdin, over.signal).catch(() => undefined);
    const both = Promise.all([receive(main, stdout), receive(errors, stderr)]);
    return (await untilAborted(both, caller.signal))[0];
  } finally {
    over.abort();
    for (const channel of channels) channel.close();
  }
}

/** Runs a program with no terminal, and passes its streams through unchanged. Gives its exit code. */
export const runAttached = (seat: Seat, argv: string[], streams: Streams): Promise<number> =>
  serve(seat, newPath(seat), ['exec', '--', ...argv], streams);

/** Gives the exit code of an interactive bash. `note` hears of what the sandbox lacks for one. */
export async function runInteractive(
  given: Seat,
  streams: Streams & { stdin: ReadStream; stdout: WriteStream },
  { prompt, note }: { prompt: string; note: (message: string) => void },
): Promise<number> {
  const { sandbox, caller, user } = given;
  const { stdin, stdout } = streams;
  const ask = (label: string, script: string): ReturnType<typeof housekeep> =>
    housekeep(sandbox, caller, label, script, { user, ownPath: true });
  const hasCwd = (await ask('enter', sh`cd -- ${given.cwd}`)).returncode === 0;
  if (!hasCwd) note(`The working directory ${given.cwd} is gone, or closed to the agent.`);
  // Few images know every terminal's name, and nearly every terminal passes for this one.
  const TERM = process.env.TERM === 'dumb' ? 'dumb' : 'xterm-256color';
  const seat = { ...given, cwd: hasCwd ? given.cwd : sandbox.paths.logs, env: { ...given.env, TERM } };
  const path = newPath(seat);
  // No start-up file, since the agent's commands read none. The local sandbox's history would be the operator's own.
  const bash = sh`PS1=${prompt} HISTFILE=${path}.history exec "$BASH" --norc -i`;

  const { output } = await ask('find a terminal', source(seat, ['find_terminal']));
  const way = /^with_\w+$/m.exec(output)?.[0];
  if (way === undefined) {
    note(
      "This sandbox cannot open a terminal: that takes util-linux's script or python3, and /dev/pts. " +
        'The shell has no job control, history or full-screen programs, and Ctrl-C leaves it.',
    );
    return serve(seat, path, ['eval', `${bash} 2>&1`], streams);
  }

  const sized = sh`command -p stty sane rows ${stdout.rows} cols ${stdout.columns}; command -p tty >${path}.tty`;
  let input: Writable | undefined;
  const resize = (): void => input && sendSize(input, stdout.rows, stdout.columns);
  // A terminal that has hung up refuses this with an error event.
  stdin.on('error', () => undefined).setRawMode(true);
  // Node's raw mode still adds a carriage return to each newline, which garbles full-screen programs.
  spawnSync('stty', ['-opost'], { stdio: ['inherit', 'ignore', 'ignore'] });
  stdout.on('resize', resize);
  try {
    return await serve(seat, path, [way, `${sized}; ${bash}`], streams, (attached) => {
      input = attached;
      resize();
    });
  } finally {
    stdout.off('resize', resize);
    stdin.setRawMode(false);
  }
}
