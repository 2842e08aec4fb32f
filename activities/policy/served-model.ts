/**
 * What an engine serves under a request's model name: how long its context is, and which adapter it takes.
 *
 * The engine is asked. A router may hide the answer, and counts each refusal against the engine: a few in a row and it sends the
 * engine nothing for a minute. So one trial goes first, and the worker's other trials use what its call has shown.
 */
import { setTimeout as sleep } from 'node:timers/promises';
import { jsonOrNull } from '../../core/parse';
import { untilAborted } from '../../system/shared-work';
import type { EndpointOptions } from './endpoint';
import type { Description, Engine } from './engines/engine';
import { call } from './http';

/** The engine may be restarted with other settings. */
const FRESH_MS = 60_000;
/** A refusal comes at once, so a call that takes this long has been accepted. */
const REFUSAL_MS = 1000;
const ASKING_MS = 5000;
/** Any other status is the server's own word that it has no such page. */
const NOT_NOW = [429, 502, 503, 504];

/** The questions and the first call to an engine in a while, and what they have shown. */
class Scout {
  readonly startedAt = Date.now();
  readonly answered = new AbortController();
  readonly asked: Promise<unknown>;
  readonly back: Promise<unknown>;
  known: Description = {};
  private wasUnanswered = false;
  private hasAsked = false;

  constructor(root: string, engine: Engine, { key, spec }: EndpointOptions) {
    const get = async (path: string): Promise<unknown> => {
      const reply = await call(root + path, key, undefined, AbortSignal.timeout(ASKING_MS)).catch(() => null);
      if (reply && !NOT_NOW.includes(reply.status))
        return reply.status === 200 ? jsonOrNull(reply.text) : null;
      this.wasUnanswered = true;
      return undefined;
    };
    this.asked = engine.describe(get, spec.model).then((description) => {
      this.known = description;
      this.hasAsked = true;
    });
    const { signal } = this.answered;
    this.back = this.asked.then(() => sleep(REFUSAL_MS, undefined, { signal })).catch(() => undefined);
  }

  /** The engine may have been down, and be up by now. */
  get isInDoubt(): boolean {
    return this.hasAsked && this.wasUnanswered && !this.answered.signal.aborted;
  }
}

/** Oldest first. */
const scouts = new Map<string, Scout>();

/** One trial's view. */
export class ServedModel {
  contextLength: number;
  private description: Description = {};
  private scout: Scout | undefined;
  private hasSampled = false;

  constructor(
    private readonly root: string,
    private readonly engine: Engine,
    private readonly options: EndpointOptions,
  ) {
    this.contextLength = options.spec.context_length ?? Infinity;
  }

  /** The LoRA that `policy.model` names, for an engine that `ignoresModel`. */
  get adapter(): string | undefined {
    return this.description.adapter;
  }

  /** Comes before every call. A trial keeps to the adapter that it first sampled from. */
  async beforeCall(signal: AbortSignal): Promise<void> {
    const { root, engine, options, hasSampled } = this;
    if (this.contextLength < Infinity && (hasSampled || !engine.ignoresModel)) return;
    for (const [name, { startedAt }] of scouts) {
      if (Date.now() - startedAt < FRESH_MS) break;
      scouts.delete(name);
    }
    const name = `${root}${engine.path} ${options.spec.model}`;
    if (!hasSampled && scouts.get(name)?.isInDoubt) scouts.delete(name);
    const [isFirstCall, other] = [!this.scout, scouts.get(name)];
    const scout = (this.scout = other ?? new Scout(root, engine, options));
    scouts.set(name, scout);

    if (!hasSampled) {
      await untilAborted(scout.asked, signal);
      const mayBeRefused = this.contextLength === Infinity || scout.known.adapter !== undefined;
      if (other && isFirstCall && mayBeRefused) await untilAborted(scout.back, signal);
      this.description = scout.known;
    }
    if (this.contextLength === Infinity) this.contextLength = scout.known.contextLength ?? Infinity;
  }

  noteAccepted(): void {
    this.hasSampled = true;
    this.scout?.answered.abort();
  }

  /** A refusal has stated the length. */
  noteLength(contextLength: number): void {
    this.contextLength = contextLength;
    if (this.scout) this.scout.known = { ...this.scout.known, contextLength };
    this.scout?.answered.abort();
  }

  /** Whether the refusal of a call for `adapter` shows that the model's name is only a label. The call is then worth repeating. */
  noteRefusal(adapter: string | undefined, text: string): boolean {
    const { isLabelIf } = this.description;
    if (adapter === undefined || !isLabelIf?.test(text)) return false;
    this.description = { isLabelIf };
    if (this.scout) this.scout.known = { ...this.scout.known, adapter: undefined };
    return true;
  }
}
