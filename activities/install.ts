import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { insist } from './housekeeping';
import type { Sandbox } from './sandbox/sandbox';
import { bundledScript, sh } from './sandbox/shell';
import { readSmallFolder, writeSmallFolder } from './small-folder';
import type { StepContext } from './steps';
import { ignoredIn } from './task/harborignore';

/** Shell source that undoes what Windows does to a folder's scripts. See mend-scripts.sh. */
export const mendScripts = (dir: string, script: string): string =>
  `(${bundledScript('mend-scripts.sh')}${sh`mend ${dir} ${script}`})`;

/** Returns the commands that are left to run. */
async function stage(
  sandbox: Sandbox,
  context: StepContext,
  from: string[],
  staged: string,
): Promise<string[]> {
  const [first, ...later] = from;
  // A retry may find the script running, and must start no process beside it.
  const small =
    first !== undefined && later.length === 0 && context.attempt === 1 ? readSmallFolder(first) : null;
  if (small) return writeSmallFolder(sandbox, context, small, staged);
  for (const folder of from) await sandbox.upload(folder, staged);
  return [];
}

/**
 * Replaces a folder in the sandbox with those `from` the host, each laid over the one before, and makes its script executable.
 * With none, the image's own folder stays. `after` runs with it.
 * The upload goes to a new place and is moved by a command that runs once, so a retry cannot disturb a script that is running.
 */
export async function installFolder(
  sandbox: Sandbox,
  context: StepContext,
  { from, to, script, after = 'true' }: { from: string[]; to: string; script: string; after?: string },
): Promise<void> {
  const staged = `${sandbox.paths.state}/${randomUUID()}`;
  const finishStaging = await stage(sandbox, context, from, staged);
  const ignored = from.flatMap((folder, index) =>
    ignoredIn(folder).filter(
      (path) =>
        !from
          .slice(index + 1)
          .some((later) => existsSync(join(later, path)) && !ignoredIn(later).includes(path)),
    ),
  );
  const steps = [
    ...finishStaging,
    ...ignored.map((path) => sh`rm -rf -- ${staged}/${path}`),
    ...(from.length > 0 ? [sh`rm -rf -- ${to} && mv -- ${staged} ${to} && chmod -R a+rX ${to}`] : []),
    mendScripts(to, script),
    sh`chmod a+x ${to}/${script}`,
    after,
  ];
  await insist(sandbox, context, `install ${to}`, steps.join(' && '));
}
