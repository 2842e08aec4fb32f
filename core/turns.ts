import { z } from 'zod';
import { sequencesIn } from './sequences';
import { entriesOf, type Entry, type EntryOf, type Message } from './trajectory';

/** The entries of one turn, for those who read a trial turn by turn. */
export interface Turn {
  turn: number;
  /** What the policy was told before it, apart from the last turn's answers. */
  prompt: Message[];
  reply?: EntryOf<'reply'>;
  runs: EntryOf<'command' | 'tool'>[];
  /** Observations and corrections. The turn that ends the loop has none. */
  answers: Message[];
  changed: string[];
  /** Such as "subagent, sequence 2", for a program's turn outside its main sequence. */
  sequence?: string | undefined;
}

const callsSchema = z
  .array(z.object({ id: z.string(), function: z.object({ name: z.string(), arguments: z.string() }) }))
  .catch([]);

/** A program's record as a built-in agent would have written it, with each tool's answer under the turn that called it. */
export function asLoop(entries: Entry[]): Entry[] {
  const requests = entriesOf(entries, 'request');
  if (requests.length === 0) return entries;
  const byId = new Map(requests.map((request) => [request.data.id, request.data]));
  const firstAfter = new Map(requests.toReversed().map((request) => [request.data.after, request]));
  // An external agent's commands are on record, and need not be read off its conversation.
  const hasRuns = entries.some(({ type }) => type === 'command');
  const loop = entries.flatMap((entry): Entry[] => {
    if (entry.type !== 'reply') return ['snapshot', 'command', 'tool'].includes(entry.type) ? [entry] : [];
    const { turn } = entry;
    const [asked, next] = [byId.get(entry.data.to ?? ''), firstAfter.get(turn)];
    const said = (data: Message[] = []): Entry[] =>
      data.length > 0 ? [{ type: 'messages', turn, elapsed_ms: 0, data }] : [];
    const isShown = asked?.after !== null && firstAfter.get(asked?.after ?? null)?.data === asked;
    const runs = callsSchema
      .parse(entry.data.message.tool_calls)
      .map(({ id, function: call }, index): Entry => {
        const output = next?.data.messages.find((message) => message.tool_call_id === id)?.content;
        const data = { ...call, output: typeof output === 'string' ? output : '', reward: null };
        // Only the time of all of a turn's calls is known.
        return { type: 'tool', turn, elapsed_ms: index === 0 ? (next?.elapsed_ms ?? 0) : 0, data };
      });
    return [
      ...said(isShown ? [] : asked?.messages),
      entry,
      ...(hasRuns ? [] : runs),
      ...said(next?.data.messages),
    ];
  });
  return loop.sort((a, b) => a.turn - b.turn);
}

/** By turn, for those outside the main sequence. */
export function sequenceLabels(entries: Entry[]): Map<number, string> {
  return new Map(
    sequencesIn(entries).flatMap(({ kind, own }, index) =>
      kind === 'main' ? [] : own.map(({ turn }) => [turn, `${kind}, sequence ${index}`] as const),
    ),
  );
}

/** What a program printed, over all of a task's steps. */
export const logIn = (entries: Entry[]): string =>
  entriesOf(entries, 'exit')
    .map(({ data }) => data.log)
    .join('\n');

export function turnsIn(entries: Entry[]): Turn[] {
  const turns: Turn[] = [];
  const labels = sequenceLabels(entries);
  for (const entry of asLoop(entries)) {
    if (entry.type === 'end' || entry.type === 'exit' || entry.turn < 0) continue;
    let current = turns.at(-1);
    if (current?.turn !== entry.turn) {
      current = {
        turn: entry.turn,
        prompt: [],
        runs: [],
        answers: [],
        changed: [],
        sequence: labels.get(entry.turn),
      };
      turns.push(current);
    }
    if (entry.type === 'messages') (current.reply ? current.answers : current.prompt).push(...entry.data);
    if (entry.type === 'reply') current.reply = entry;
    if (entry.type === 'command' || entry.type === 'tool') current.runs.push(entry);
    if (entry.type === 'snapshot' && 'changed' in entry.data)
      current.changed = [...new Set([...current.changed, ...entry.data.changed])];
  }
  return turns;
}
