import { isFinal, type PendingTrial, type Trial, type TrialResult } from '../../core/result';
import { number, plain, span, stateOf } from '../../reports/text';

function lineFor(trial: Trial): string {
  if (trial.status === 'aborted') return `${trial.id}  aborted`;
  if (isFinal(trial))
    return `${trial.id}  ${trial.status}${trial.reward === null ? '' : ` ${number(trial.reward)}`}  (${stateOf(trial)})`;
  const { doing, waiting, last_error } = trial.progress ?? {};
  if (waiting !== undefined) return `${trial.id}  waiting: ${waiting}`;
  if (doing === 'retrying') return `${trial.id}  retrying: ${last_error ?? ''}`;
  return `${trial.id}  ${trial.step === 'agent' ? `agent, turn ${trial.turns}` : (trial.step ?? trial.status)}`;
}

const isHeldUp = ({ progress }: PendingTrial): boolean =>
  progress?.doing === 'retrying' || progress?.waiting !== undefined;

/** Live progress on standard error: redrawn in place on a terminal, and a line for each new phase elsewhere. */
export class Progress {
  private readonly active = new Map<string, PendingTrial>();
  private readonly finished = new Set<string>();
  private drawnLines = 0;

  private readonly startedAt = Date.now();
  private readonly rewards = { count: 0, sum: 0 };

  /** `kept` are the results that an earlier command left. They count in the mean alone. */
  constructor(
    private readonly total: number,
    kept: TrialResult[],
  ) {
    for (const result of kept) this.count(result);
  }

  update(trial: Trial): void {
    if (this.finished.has(trial.id)) return;
    if (isFinal(trial)) {
      this.active.delete(trial.id);
      this.finished.add(trial.id);
      this.count(trial);
      // A terminal has the figures in its last line.
      const figures = process.stderr.isTTY ? '' : `  ${this.figures()}`;
      return this.say(`[${this.finished.size}/${this.total}] ${lineFor(trial)}${figures}`);
    }
    if (trial.step === null) return;
    const previous = this.active.get(trial.id);
    this.active.set(trial.id, trial);
    if (process.stderr.isTTY) this.draw('');
    else if (previous?.step !== trial.step || (isHeldUp(trial) && !isHeldUp(previous)))
      this.say(lineFor(trial));
  }

  /** For a trial that another takes the place of. */
  forget(id: string): void {
    this.active.delete(id);
  }

  /** Prints a line that stays. */
  say(message: string): void {
    this.draw(`${plain(message)}\n`);
  }

  /** Lets `print` write to the same terminal. */
  aside(print: () => void): void {
    this.clear();
    print();
  }

  clear(): void {
    if (this.drawnLines > 0) process.stderr.write(`\x1b[${this.drawnLines}F\x1b[J`);
    this.drawnLines = 0;
  }

  private count({ reward }: TrialResult): void {
    if (reward === null) return;
    this.rewards.count++;
    this.rewards.sum += reward;
  }

  private figures(): string {
    const [{ count, sum }, done, seconds] = [
      this.rewards,
      this.finished.size,
      (Date.now() - this.startedAt) / 1000,
    ];
    const rest =
      done > 0 && done < this.total ? [`about ${span((seconds * (this.total - done)) / done)} left`] : [];
    return [...(count > 0 ? [`mean ${number(sum / count)}`] : []), `${span(seconds)} so far`, ...rest].join(
      ', ',
    );
  }

  private draw(lasting: string): void {
    const { isTTY, columns, rows } = process.stderr;
    const waiting = this.total - this.finished.size - this.active.size;
    const status = `${this.finished.size} of ${this.total} finished, ${this.active.size} running, ${waiting} waiting; ${this.figures()}`;
    const live = isTTY
      ? [
          ...[...this.active.values()]
            .slice(0, Math.max((rows || 24) - 3, 0))
            .map((trial) => `  ${lineFor(trial)}`),
          status,
        ]
      : [];
    this.clear();
    process.stderr.write(
      lasting +
        live
          .map(
            (line) =>
              `${plain(line)
                .replace(/\s/g, ' ')
                .slice(0, (columns || 80) - 1)}\n`,
          )
          .join(''),
    );
    this.drawnLines = live.length;
  }
}
