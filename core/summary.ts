import { firstOwnTurn } from './checkpoints';
import type { Summary } from './outcome';
import { sum } from './scoreboard';
import { sequencesIn, type Node } from './sequences';
import { entriesOf, type Entry, type Trajectory } from './trajectory';

const secondsIn = (entries: Entry[]): number =>
  Math.round(sum(entries.map((entry) => entry.elapsed_ms))) / 1000;

/** Enough to see a pattern, and few enough for a workflow history. */
const MAX_LISTED_RETRIES = 200;

function programIn(entries: Entry[]): Summary['program'] {
  const requests = entriesOf(entries, 'request').map(({ data }) => data);
  const exit = entriesOf(entries, 'exit').at(-1)?.data;
  if (!exit && requests.length === 0) return undefined;
  const sequences = sequencesIn(entries);
  // Replies stand in for tokens where the endpoint counts none.
  const sampled = (nodes: Node[]): number =>
    sum(nodes.map(({ reply }) => reply.usage?.completion_tokens ?? 1));
  const all = sampled(sequences.flatMap(({ own }) => own));
  return {
    release: exit?.release,
    returncode: exit?.returncode ?? null,
    sequences: sequences.length,
    main_share: all > 0 ? sampled(sequences.find(({ kind }) => kind === 'main')?.own ?? []) / all : 1,
    rewritten_replies: new Set(requests.filter(({ rewritten }) => rewritten).map(({ after }) => after)).size,
  };
}

/** A fork's weights are those of the tokens that it trains on. All else counts what it inherited too. */
export function summarize({ entries, retries, fork_of }: Trajectory): Summary {
  const replies = entriesOf(entries, 'reply');
  const commands = entriesOf(entries, 'command');
  const usages = replies.flatMap((reply) => reply.data.usage ?? []);
  const tokens = (key: 'prompt_tokens' | 'completion_tokens'): number | null =>
    usages.length > 0 ? sum(usages.map((usage) => usage[key])) : null;
  const versions = replies
    .flatMap(({ turn, data }) => (turn < firstOwnTurn({ fork_of }) ? [] : (data.tokens?.pieces ?? [])))
    .flatMap((piece) => piece.weight_version ?? [])
    // Numerically, so that "10" comes after "9".
    .sort(new Intl.Collator('en', { numeric: true }).compare);
  const [min, max] = [versions[0], versions.at(-1)];
  const program = programIn(entries);
  const work = [...commands, ...entriesOf(entries, 'request'), ...entriesOf(entries, 'exit')];
  return {
    ...(program && { program }),
    tool_rewards: entriesOf(entries, 'tool').flatMap(({ turn, data: { name, reward } }) =>
      reward === null ? [] : { turn, tool: name, reward },
    ),
    weight_versions: min !== undefined && max !== undefined ? { min, max } : null,
    turns: new Set([...replies, ...commands, ...entriesOf(entries, 'tool')].map((entry) => entry.turn)).size,
    usage: {
      commands: commands.length,
      prompt_tokens: tokens('prompt_tokens'),
      completion_tokens: tokens('completion_tokens'),
      oom_kills: commands.filter((command) => command.data.out_of_memory).length,
    },
    timings: {
      ...(replies.length > 0 && { model: secondsIn(replies) }),
      ...(work.length > 0 && { commands: secondsIn(work) }),
    },
    retries: retries.slice(0, MAX_LISTED_RETRIES),
  };
}
