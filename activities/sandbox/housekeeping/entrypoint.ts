import type { Task } from '../../task/task';
import type { Sandbox } from '../sandbox';

const PATIENCE_MS = 30_000;

/** Ends once a process is the command, or none is left that has it among its arguments. */
const AWAIT_COMMAND = `while :; do
  pending=
  for file in /proc/[0-9]*/cmdline; do
    line=
    while IFS= read -r -d '' word; do line+="$word "; done <"$file"
    [[ $line != "$HANDED "* ]] || exit 0
    [[ $line != *"$LONGEST"* ]] || pending=yes
  done
  [[ $pending ]] && sleep 0.1 || exit 0
done`;

/** An ENTRYPOINT that seeds files or starts a service must have done so before any work is put in its sandbox, or judged there. */
export class Entrypoints {
  /** The tasks whose ENTRYPOINT stays up without running its arguments. They are waited for only once. */
  private readonly endless = new Set<string>();

  /** Waits until it has handed over to its arguments, which begin with `words`. A healthcheck says better when that is. */
  async awaitHandover(
    sandbox: Sandbox,
    { dir, environment }: Task,
    words: string[],
    signal: AbortSignal,
  ): Promise<void> {
    if (environment.healthcheck || this.endless.has(dir)) return;
    const [longest = ''] = words.toSorted((a, b) => b.length - a.length);
    const { timedOut } = await sandbox.run({
      id: 'await-entrypoint',
      script: AWAIT_COMMAND,
      env: { BASH_ENV: '', HANDED: words.join(' '), LONGEST: longest },
      cwd: '/',
      user: sandbox.admin,
      timeoutMs: PATIENCE_MS,
      signal,
    });
    if (timedOut) this.endless.add(dir);
  }
}
