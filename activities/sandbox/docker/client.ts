/** Runs the `docker` command, or BuildKit's. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { Readable } from 'node:stream';
import { kill } from '../../../system/processes';
import { dockerConfigDir } from '../docker-config';
import { endpoint } from './endpoint';

/** Its file 3 closes when the worker ends, however that happens. */
const TIED = '{ read -r -u 3; kill -KILL 0; } >/dev/null 2>&1 & exec "$@" 3<&-';

/** Leads the command to trialflow's engine. Of the worker's other variables it has those that are `kept`: by default no secrets. */
export function clientEnv(
  kept = /^(PATH|HOME|SSH_AUTH_SOCK|DOCKER_(CERT_PATH|TLS_VERIFY))$/,
): NodeJS.ProcessEnv {
  const isKept = (name: string): boolean => kept.test(name) && !/^DOCKER_(HOST|CONTEXT)$/.test(name);
  return {
    ...Object.fromEntries(Object.entries(process.env).filter(([name, value]) => isKept(name) && value)),
    DOCKER_CONFIG: dockerConfigDir(),
    ...endpoint().env,
  };
}

export interface ClientCall {
  /** Default: docker. */
  program?: string;
  env: NodeJS.ProcessEnv;
  input?: string | Readable;
  signal?: AbortSignal | undefined;
  /** Only this many characters are kept, of the end of each stream. */
  tail?: number;
  /** Otherwise the command goes on if the worker is killed. */
  endsWithWorker?: boolean;
  /** Notes the process, before it has its input and so before it can do anything. */
  note?: ((pid: number) => void) | undefined;
}

export interface ClientReply {
  ok: boolean;
  stdout: string;
  stderr: string;
}

async function endOf(stream: Readable, length: number): Promise<string> {
  let text = '';
  for await (const chunk of stream.setEncoding('utf8')) text = (text + String(chunk)).slice(-length);
  return text;
}

export async function runClient(args: string[], call: ClientCall): Promise<ClientReply> {
  const { program = 'docker', env, input = '', signal, tail = Infinity, endsWithWorker, note } = call;
  signal?.throwIfAborted();
  // In a group of its own, since a plugin is a child of the client.
  const options = { env, cwd: '/', detached: true };
  const child = endsWithWorker
    ? spawn('bash', ['-p', '-c', TIED, '-', program, ...args], {
        ...options,
        stdio: ['pipe', 'pipe', 'pipe', 'pipe'],
      })
    : spawn(program, args, options);
  await once(child, 'spawn');
  const pid = child.pid ?? NaN;
  const end = (): void => kill(-pid);
  // The streams of tar-fs would pass a closed pipe off as an error of their own.
  const source = Readable.from(input);
  signal?.addEventListener('abort', end);
  try {
    signal?.throwIfAborted();
    note?.(pid);
    // Its exit code says why it stopped reading.
    child.stdin.on('error', () => undefined);
    source.on('error', (error) => child.stdout.destroy(error)).pipe(child.stdin);
    const [stdout, stderr] = await Promise.all([
      endOf(child.stdout, tail),
      endOf(child.stderr, tail),
      once(child, 'exit'),
    ]);
    signal?.throwIfAborted();
    if (child.exitCode === null) throw new Error(`${program} ${args[0]} was ended by ${child.signalCode}`);
    return { ok: child.exitCode === 0, stdout, stderr };
  } finally {
    signal?.removeEventListener('abort', end);
    source.destroy();
    if (child.exitCode === null && child.signalCode === null) end();
    child.stdio[3]?.destroy();
  }
}
