import { existsSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { InputError } from '../../core/errors';
import { listDir } from '../../system/files';

export function isTaskDir(dir: string): boolean {
  return existsSync(join(dir, 'task.toml'));
}

/** The task that `path` is, or the tasks directly inside it. */
export function findTaskDirs(path: string): string[] {
  const dir = resolve(path);
  if (!existsSync(dir))
    throw new InputError(`There is no task at ${path}. Give a task's folder, or a name in --tasks-dir.`);
  if (isTaskDir(dir)) return [dir];
  // A folder that looks like a task but lacks its task.toml is reported by loadTask rather than skipped.
  const looksLikeTask = (child: string): boolean =>
    isTaskDir(child) || existsSync(join(child, 'instruction.md'));
  const found = listDir(dir)
    .sort()
    .map((name) => join(dir, name))
    .filter(looksLikeTask);
  if (found.length === 0)
    throw new InputError(
      `${path} has no task.toml, and no folder in it has one. Give a Harbor task's folder.`,
    );
  return found;
}

export class TaskNotFoundError extends InputError {
  static readonly opening = 'No task "';

  constructor(name: string, why: string) {
    super(`${TaskNotFoundError.opening}${name}": ${why}`);
  }
}

/** The folder of a task that a request names. The request's schema has ruled out `..`. */
export function taskDirIn(tasksDir: string | undefined, name: string): string {
  if (tasksDir === undefined)
    throw new TaskNotFoundError(
      name,
      `this worker has no tasks directory. Start it with --tasks-dir, or set HARBOR_TASKS_DIR.`,
    );
  const dir = join(tasksDir, name);
  if (!isTaskDir(dir)) throw new TaskNotFoundError(name, `${join(dir, 'task.toml')} does not exist.`);
  return dir;
}
