/** Compares our prompts, extensions and parsers with what Python's transformers renders. */
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { callsIn } from '../../activities/agent/actions';
import type { ChatTokenizer } from '../../activities/policy/tokens/chat-tokenizer';
import { loadTokenizer } from '../../activities/policy/tokens/load';
import { parseReply } from '../../activities/policy/tokens/tool-calls';
import { InputError } from '../../core/errors';
import type { Message } from '../../core/trajectory';

interface Encoded {
  text: string;
  ids: number[];
}

interface Turn {
  reply: Message;
  observations: Message[];
  sampled: number[] | null;
  tail: Encoded | null;
}

interface Conversation {
  mode: 'text' | 'tools';
  options: Record<string, boolean>;
  opening: Message[];
  tools: object[] | null;
  prompt: Encoded | null;
  turns: Turn[];
}

export interface Verdict {
  /** "match", with the format of the calls; "refused", with the reason; or "DIFFER". */
  summary: string;
  differences: string[];
}

/** The turn with ids of ours in place of those in the style of Kimi, which must come back from its sampled tokens. */
const withOurIds = (turn: Turn): Turn =>
  JSON.parse(JSON.stringify(turn).replaceAll('functions.bash:', 'call_')) as Turn;

const callsMade = (reply: Message): unknown[] => callsIn(reply).map(({ name, args }) => [name, args]);

function* differences(
  ours: ChatTokenizer,
  { opening, tools, prompt, turns }: Conversation,
): Generator<string> {
  const differ = (ids: number[], theirs: number[] | undefined): string[] => {
    if (!theirs) return ['transformers gave nothing'];
    if (isDeepStrictEqual(ids, theirs)) return [];
    const at = ids.findIndex((id, index) => id !== theirs[index]);
    const near = (all: number[]): string =>
      JSON.stringify(ours.decode(at < 0 ? all.slice(-30) : all.slice(Math.max(at - 10, 0), at + 20)));
    return [`ours ${near(ids)}\n  theirs ${near(theirs)}`];
  };
  yield* differ(ours.prompt(opening, tools ?? undefined), prompt?.ids);
  for (const turn of turns) {
    const { reply, observations, sampled, tail } = ours.toolFormat === 'kimi_k2' ? withOurIds(turn) : turn;
    // A reply that was cut off gets its ending too. Harmony's is not the token that is sampled.
    yield* differ(ours.extension(sampled?.slice(0, -1) ?? [], reply, observations), tail?.ids);
    if (!sampled || !tail) continue;
    const endsAlike = sampled.at(-1) === tail.ids[0] || ours.toolFormat === 'harmony';
    if (endsAlike) yield* differ(ours.extension(sampled, reply, observations), tail.ids.slice(1));
    if (!ours.toolFormat || !tools) continue;
    const text = ours.decode(sampled);
    if (!isDeepStrictEqual(callsMade(parseReply(text, ours.toolFormat, tools, 0)), callsMade(reply)))
      yield `calls misread in ${JSON.stringify(text)}`;
  }
}

async function verdict(dir: string, name: string, conversations: Conversation[]): Promise<Verdict> {
  const found: string[] = [];
  let format = '';
  try {
    for (const conversation of conversations) {
      const ours = await loadTokenizer(name, conversation.options, { tokenizersDir: dir, dataDir: dir });
      found.push(...differences(ours, conversation));
      if (conversation.tools) format = `, ${ours.toolFormat ?? 'no parser'}`;
    }
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    const reason = error.message.replace(/^.*?: /, '').replace(/\. Put a .*/, '');
    return { summary: `refused: ${reason}`, differences: [] };
  }
  return { summary: found.length === 0 ? `match${format}` : 'DIFFER', differences: found };
}

/** For each template's name, the verdicts on user messages and on tool messages. `dir` is a scratch folder. */
export async function verdicts(
  templates: string[],
  { python, vocabulary, dir }: { python: string; vocabulary: string; dir: string },
): Promise<Record<string, [Verdict, Verdict]>> {
  execFileSync(python, [join(__dirname, 'reference.py'), vocabulary, dir, ...templates], { stdio: 'pipe' });
  const references = JSON.parse(readFileSync(join(dir, 'reference.json'), 'utf8')) as Record<
    string,
    Conversation[]
  >;
  const all: Record<string, [Verdict, Verdict]> = {};
  for (const [name, conversations] of Object.entries(references)) {
    const of = (wanted: string): Conversation[] => conversations.filter(({ mode }) => mode === wanted);
    all[name] = [await verdict(dir, name, of('text')), await verdict(dir, name, of('tools'))];
  }
  return all;
}
