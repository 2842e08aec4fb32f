/** A program's replies form a tree, since it may go on from any of them or start afresh. This cuts the tree into sequences. */
import { entriesOf, type Entry, type EntryData, type Message, type Reply } from './trajectory';

export const SEQUENCE_KINDS = ['main', 'subagent', 'summary', 'title', 'branch', 'restart', 'other'] as const;
export type SequenceKind = (typeof SEQUENCE_KINDS)[number];

export interface Node {
  turn: number;
  reply: Reply;
  /** A built-in agent makes none. */
  request: EntryData['request'] | undefined;
  parent: Node | undefined;
}

export interface Sequence {
  kind: SequenceKind;
  /** The turns before its own, which another sequence trains. */
  inherited: Node[];
  own: Node[];
}

/** How much of a reply is looked for in a later conversation's opening. */
const QUOTED_LENGTH = 80;

/** By turn. */
export function nodesIn(entries: Entry[]): Map<number, Node> {
  const requests = new Map(entriesOf(entries, 'request').map(({ data }) => [data.id, data]));
  const nodes = new Map<number, Node>();
  let previous: Node | undefined;
  for (const { turn, data: reply } of entriesOf(entries, 'reply')) {
    const request = requests.get(reply.to ?? '');
    previous = { turn, reply, request, parent: request ? nodes.get(request.after ?? -1) : previous };
    nodes.set(turn, previous);
  }
  return nodes;
}

/** From the opening of its conversation to `node`. */
export function pathTo(node: Node | undefined): Node[] {
  const path: Node[] = [];
  for (let at = node; at; at = at.parent) path.push(at);
  return path.reverse();
}

/** What a program sent before each reply, and the reply. */
export const messagesAlong = (path: Node[]): Message[] =>
  path.flatMap(({ request, reply }) => [...(request?.messages ?? []), reply.message]);

/** At a fork the longer side keeps the turns before it, so that a reply which the program threw away does not split a run in two. */
function chainsOf(nodes: Node[]): Node[][] {
  const heirs = new Map<Node, { heir: Node; length: number }>();
  for (const node of nodes.toReversed()) {
    const { parent, request } = node;
    if (!parent || request?.purpose !== parent.request?.purpose || request?.aside !== parent.request?.aside)
      continue;
    const length = 1 + (heirs.get(node)?.length ?? 0);
    if (length >= (heirs.get(parent)?.length ?? 0)) heirs.set(parent, { heir: node, length });
  }
  return nodes
    .filter((node) => !node.parent || heirs.get(node.parent)?.heir !== node)
    .map((first) => {
      const chain = [first];
      for (let next = heirs.get(first); next; next = heirs.get(next.heir)) chain.push(next.heir);
      return chain;
    });
}

const contentOf = ({ content }: Message): string => (typeof content === 'string' ? content : '');
const openingOf = ({ request }: Node): string => (request?.messages ?? []).map(contentOf).join('\n');
const hasTools = (node: Node | undefined): boolean => node?.request?.tools !== undefined;

/** For a run that ended before a call was answered. A restart has the tools that it had, and does not end on a call's argument. */
function isSpawned(first: Node, nodes: Node[]): boolean {
  const caller = nodes.findLast(
    ({ turn, request, reply }) => turn < first.turn && !request?.purpose && reply.message.tool_calls,
  );
  if (!caller || nodes.some(({ parent }) => parent === caller)) return false;
  const task = JSON.stringify(openingOf(first).trim().slice(-QUOTED_LENGTH).split('\n').at(-1)).slice(1, -1);
  const isAsked =
    task.length > 3 &&
    JSON.stringify(caller.reply.message.tool_calls).includes(JSON.stringify(task).slice(1, -1));
  return isAsked || first.request?.tools?.length !== pathTo(caller)[0]?.request?.tools?.length;
}

/** What a chain is, unless it is the agent's own work. Most programs do not say, so its place in the tree must tell. */
function sideKindOf([first, second]: Node[], nodes: Node[]): SequenceKind | undefined {
  if (!first) return undefined;
  if (first.request?.purpose) return first.request.purpose;
  if (first.parent) return 'branch';
  const isWithinCall = ({ turn, parent, request }: Node): boolean =>
    !request?.purpose && !!parent?.reply.message.tool_calls && parent.turn < first.turn && first.turn < turn;
  if (hasTools(first) && (nodes.some(isWithinCall) || isSpawned(first, nodes))) return 'subagent';
  if (second || first.reply.message.tool_calls) return undefined;
  const said = contentOf(first.reply.message).trim().slice(-QUOTED_LENGTH);
  const quotes = (node: Node): boolean =>
    !node.parent && node.turn > first.turn && openingOf(node).includes(said);
  if (!hasTools(first) && /\btitle\b/i.test(openingOf(first).slice(0, 1000))) return 'title';
  return said !== '' && nodes.some(quotes) ? 'summary' : undefined;
}

/** In the order they began. Each reply is the own turn of exactly one, and exactly one is the main one. */
export function sequencesIn(entries: Entry[]): Sequence[] {
  const nodes = [...nodesIn(entries).values()];
  const chains = chainsOf(nodes).map((own) => {
    const side = sideKindOf(own, nodes);
    const merits = [!own[0]?.request?.aside, side === undefined, hasTools(own[0])];
    return { own, side, rank: merits.reduce((rank, merit) => 2 * rank + Number(merit), 0) };
  });
  const [main] = chains.toSorted((a, b) => b.rank - a.rank || b.own.length - a.own.length);
  return chains.map(({ own, side }) => ({
    kind: own === main?.own ? 'main' : (side ?? (hasTools(own[0]) || own.length > 1 ? 'restart' : 'other')),
    inherited: pathTo(own[0]?.parent),
    own,
  }));
}
