import { Counter, Gauge, Histogram, type Registry } from 'prom-client';
import { secondsSince } from '../../core/progress';
import type { Progress, Retry, TrialResult } from '../../core/result';
import { groupBy } from '../../core/scoreboard';
import type { Reply } from '../../core/trajectory';

export interface HostState {
  capacity: number;
  used(): number;
  isAdmitting(): boolean;
  live(): Progress[];
}

const SECONDS = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000];

/** What one worker process counts. */
export class HostMetrics {
  private readonly outcomes: Counter<'status' | 'cause'>;
  private readonly stepSeconds: Histogram<'step'>;
  private readonly retries: Counter<'step'>;
  private readonly moves: Counter;
  private readonly reaped: Counter;
  private readonly tokens: Counter<'kind'>;
  private readonly modelSeconds: Histogram;
  private readonly queueSeconds: Histogram;

  constructor(registry: Registry, state: HostState) {
    const registers = [registry];
    const gauge = (name: string, help: string, read: () => number): Gauge =>
      new Gauge({
        name,
        help,
        registers,
        collect(): void {
          this.set(read());
        },
      });
    gauge('trialflow_slots', "This host's slots.", () => state.capacity);
    gauge('trialflow_slots_used', "This host's slots that hold a trial.", () => state.used());
    gauge(
      'trialflow_admitting',
      '0 while this host is drained, short of disk, or cannot make sandboxes.',
      () => Number(state.isAdmitting()),
    );
    const byDoing = (name: string, help: string, read: (trials: Progress[]) => number): Gauge =>
      new Gauge({
        name,
        help,
        labelNames: ['doing'],
        registers,
        collect(): void {
          this.reset();
          for (const [doing, trials] of groupBy(state.live(), (trial) => trial.doing))
            this.set({ doing }, read(trials));
        },
      });
    byDoing(
      'trialflow_live_trials',
      "This process's trials, by what they are doing.",
      ({ length }) => length,
    );
    byDoing('trialflow_longest_seconds', 'The longest that one of them has been at it.', (trials) =>
      Math.max(...trials.map(({ since }) => secondsSince(since, Date.now()))),
    );
    const histogram = (name: string, help: string): Histogram =>
      new Histogram({ name, help, buckets: SECONDS, registers });
    this.modelSeconds = histogram(
      'trialflow_model_seconds',
      'The time of each reply, without pauses and failed tries.',
    );
    this.queueSeconds = histogram('trialflow_queue_seconds', 'How long each trial waited for its slot.');
    this.tokens = new Counter({
      name: 'trialflow_tokens_total',
      help: 'Tokens of the prompts and the completions, as replies come.',
      labelNames: ['kind'],
      registers,
    });
    this.outcomes = new Counter({
      name: 'trialflow_trials_total',
      help: 'Results that this process recorded, by stop reason or error kind.',
      labelNames: ['status', 'cause'],
      registers,
    });
    this.stepSeconds = new Histogram({
      name: 'trialflow_step_seconds',
      help: 'The timings of those results.',
      labelNames: ['step'],
      buckets: SECONDS,
      registers,
    });
    this.retries = new Counter({
      name: 'trialflow_retries_total',
      help: 'Retries of phases and of model calls, as they happen.',
      labelNames: ['step'],
      registers,
    });
    this.moves = new Counter({
      name: 'trialflow_moves_total',
      help: 'The moves of the trials whose results this process recorded.',
      labelNames: ['cause'],
      registers,
    });
    this.reaped = new Counter({
      name: 'trialflow_reaped_sandboxes_total',
      help: 'Sandboxes that the reaper removed.',
      registers,
    });
  }

  countResult({ status, error, stop_reason, timings, moves = [] }: TrialResult): void {
    for (const { cause } of moves) this.moves.inc({ cause });
    this.outcomes.inc({
      status,
      cause: status === 'aborted' ? 'aborted' : (error?.kind ?? stop_reason ?? 'unknown'),
    });
    for (const [step, seconds] of Object.entries(timings))
      this.stepSeconds.observe({ step }, Math.max(seconds, 0));
  }

  retried({ step }: Retry): void {
    this.retries.inc({ step: step.replace(/-\d+$/, '') });
  }

  sampled(usage: Reply['usage'], seconds: number): void {
    this.modelSeconds.observe(seconds);
    // A counter throws on what an endpoint may well send.
    this.tokens.inc({ kind: 'prompt' }, Math.max(usage?.prompt_tokens ?? 0, 0));
    this.tokens.inc({ kind: 'completion' }, Math.max(usage?.completion_tokens ?? 0, 0));
  }

  admitted(seconds: number): void {
    this.queueSeconds.observe(Math.max(seconds, 0));
  }

  countReaped(sandboxes: number): void {
    this.reaped.inc(sandboxes);
  }
}
