/** Runs the built CLI as a user would. */
import { spawn, spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';

export const ROOT = join(__dirname, '..', '..');
const OPERATOR_SETTINGS = /^(TEMPORAL_|HARBOR_|AGENT_|OPENAI_|TRIALFLOW_(?!TEMPORAL_BIN))/;

/** Polls until `probe` gives something truthy. The limit only ends a test that has already failed. */
export async function eventually<T>(
  what: string,
  probe: () => T | Promise<T>,
  limitMs = 90_000,
): Promise<NonNullable<T>> {
  for (const giveUpAt = Date.now() + limitMs; Date.now() < giveUpAt; await sleep(50)) {
    const value = await probe();
    if (value) return value;
  }
  throw new Error(`Gave up waiting for ${what}`);
}

/** The ids of this machine's processes whose command line holds `words`. */
export const processesWith = (words: string) =>
  spawnSync('pgrep', ['-f', '--', words], { encoding: 'utf8' }).stdout.split('\n').filter(Boolean);

export const withoutOperatorSettings = () =>
  Object.fromEntries(Object.entries(process.env).filter(([name]) => !OPERATOR_SETTINGS.test(name)));

/** `build` is the folder of a built checkout. */
export function startCli(args: string[], env: Record<string, string | undefined> = {}, build = ROOT) {
  const child = spawn(process.execPath, [join(build, 'dist', 'cli', 'main.js'), ...args], {
    env: { ...withoutOperatorSettings(), ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  const output = { stdout: '', stderr: '' };
  child.stdout.setEncoding('utf8').on('data', (chunk) => (output.stdout += chunk));
  child.stderr.setEncoding('utf8').on('data', (chunk) => (output.stderr += chunk));
  const exited = new Promise<typeof output & { code: number | null }>((resolve) =>
    child.on('close', (code) => resolve({ ...output, code })),
  );
  return {
    child,
    output,
    exited,
    /** The first JSON log line with this message, such as "worker ready" or "gateway ready". */
    logged: (message: string) =>
      eventually(`the log line "${message}"`, () => {
        const line = output.stderr
          .split('\n')
          .slice(0, -1)
          .find((logged) => logged.includes(`"msg":"${message}`));
        if (!line && child.exitCode !== null)
          throw new Error(`trialflow ${args[0]} exited with ${child.exitCode}: ${output.stderr}`);
        return line && JSON.parse(line);
      }),
    stop(signal: NodeJS.Signals = 'SIGTERM') {
      child.kill(signal);
      child.kill('SIGCONT');
      return exited;
    },
  };
}

export type Cli = ReturnType<typeof startCli>;

export const runCli = (args: string[], env?: Record<string, string | undefined>) =>
  startCli(args, env).exited;
