import { execFile } from 'node:child_process';

/** Gives standard output. A failure's message has all that the program printed. */
export function run([program, ...args]: string[], input = '', env = {}): Promise<string> {
  return new Promise((resolve, reject) => {
    const options = { maxBuffer: 2 ** 26, env: { ...process.env, ...env } };
    const child = execFile(program, args, options, (error, stdout) =>
      error ? reject(new Error(`${error.message}\n${stdout}`)) : resolve(stdout),
    );
    child.stdin?.on('error', () => undefined).end(input);
  });
}
