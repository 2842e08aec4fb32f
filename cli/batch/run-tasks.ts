import { TaskPins } from '../../activities/task/pin';
import type { PinnedTask } from '../../core/origin';
import type { TrialResult } from '../../core/result';
import { passOver } from '../../core/stored';
import type { Store } from '../../store/store';
import { useTask } from '../../store/tasks';
import type { Job } from './plan';

/** The tasks of one command. Each is read once, so all its samples get the same content. */
export class RunTasks {
  private readonly pins: TaskPins;
  private readonly pinned = new Map<string, Promise<PinnedTask | null>>();
  private readonly edited = new Set<string>();

  constructor(
    private readonly store: Store,
    dataDir: string,
  ) {
    this.pins = new TaskPins(store, dataDir);
  }

  /** Undefined if the task cannot be read. Its trials then fail with the cause, and the others go on. */
  async pin(dir: string): Promise<PinnedTask | undefined> {
    const known = await this.pinned.get(dir);
    // A run may last longer than retention keeps an unused task, and a damaged archive is removed.
    if (known && !(await useTask(this.store, known.sha256))) this.pinned.delete(dir);
    return (await this.read(dir)) ?? undefined;
  }

  /** What to say, once for each task, of a trial from an earlier command that ran another content. */
  async noticeOfEdit(
    { taskDir: dir, pinned }: Job,
    { task_sha256 }: TrialResult,
  ): Promise<string | undefined> {
    if (pinned) return undefined;
    if (task_sha256 === undefined || (await this.read(dir))?.sha256 === task_sha256 || this.edited.has(dir))
      return undefined;
    this.edited.add(dir);
    return `The task ${dir} was edited since this run began. Its earlier trials are kept, and the others get the edited task. Another --name starts afresh.`;
  }

  private read(dir: string): Promise<PinnedTask | null> {
    const pinned = this.pinned.get(dir) ?? this.pins.pin(dir).catch(passOver(() => undefined));
    this.pinned.set(dir, pinned);
    return pinned;
  }
}
