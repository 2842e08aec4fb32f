/** Finds the fenced bash blocks of a reply, in time that is linear in its length. */

export interface Block {
  start: number;
  end: number;
  body: string;
}

const OPENER = /(?<![` \t])([ \t]*)(`{3,})(?:bash|mswea_bash_command)[ \t]*\r?\n/g;
/** A block closes on a fence as long as its opener and no further indented, so it can hold a Markdown file or a docstring. */
const BLOCK = new RegExp(String.raw`${OPENER.source}([\s\S]*?)\r?\n\1?\2`, 'y');

/** For each indentation, the fences that no later one is as long as. The first in the text is last. */
function longestFences(text: string): Map<string, { at: number; length: number }[]> {
  const byIndent = new Map<string, { at: number; length: number }[]>();
  for (const { index, 1: indent = '', 2: fence = '' } of [...text.matchAll(/\n([ \t]*)(`{3,})/g)].reverse()) {
    const later = byIndent.get(indent) ?? [];
    if (fence.length > (later.at(-1)?.length ?? 0)) later.push({ at: index, length: fence.length });
    byIndent.set(indent, later);
  }
  return byIndent;
}

export function fencedBlocks(text: string): Block[] {
  const fences = longestFences(text);
  const longestFrom = (at: number, indent: string): number => {
    const later = fences.get(indent) ?? [];
    while ((later.at(-1)?.at ?? Infinity) < at) later.pop();
    return later.at(-1)?.length ?? 0;
  };
  const blocks: Block[] = [];
  const openers = new RegExp(OPENER);
  for (let opener; (opener = openers.exec(text));) {
    const { index: start, 1: indent = '', 2: fence = '' } = opener;
    // Each search for a closer that is not there would read all the rest.
    if (['', indent].every((each) => longestFrom(openers.lastIndex, each) < fence.length)) continue;
    BLOCK.lastIndex = start;
    const [whole = opener[0], , , body = ''] = BLOCK.exec(text) ?? [];
    blocks.push({ start, end: (openers.lastIndex = start + whole.length), body });
  }
  return blocks;
}

/** The text with a dot for each character of a block. */
export function withBlocksBlanked(text: string): string {
  let blanked = '';
  for (const { start, end } of fencedBlocks(text))
    blanked += text.slice(blanked.length, start) + '.'.repeat(end - start);
  return blanked + text.slice(blanked.length);
}
