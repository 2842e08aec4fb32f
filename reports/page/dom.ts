export type Child = Node | string | false | null | undefined;

type Props<Tag extends keyof HTMLElementTagNameMap> = Partial<
  Omit<HTMLElementTagNameMap[Tag], 'innerHTML' | 'outerHTML' | 'style'>
>;

const FOCUSABLE = 'a, button, summary';

const present = (children: Child[]): (Node | string)[] =>
  children.filter((child) => !!child) as (Node | string)[];

/** Makes an element. A string among its children is always text. A string in place of `props` is its class. */
export function h<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  props: Props<Tag> | string,
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  Object.assign(element, typeof props === 'string' ? props && { className: props } : props);
  element.append(...present(children));
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...present(children));
}

const drawnFrom = new WeakMap<Node, string>();

/** As `fill`, but a child that would come out as it did before is kept, with its focus, selection and whatever was unfolded. */
export function redraw(element: Element, ...children: Child[]): void {
  const fresh = present(children).map((child) => (typeof child === 'string' ? new Text(child) : child));
  const focused = [...element.querySelectorAll(FOCUSABLE)].findIndex(
    (each) => each === document.activeElement,
  );
  fresh.forEach((child, index) => {
    const source = child instanceof Element ? child.outerHTML : (child.textContent ?? '');
    const old = element.childNodes[index];
    drawnFrom.set(child, source);
    if (!old) element.append(child);
    else if (drawnFrom.get(old) !== source) {
      const scrollLeft = old instanceof Element ? old.scrollLeft : 0;
      old.replaceWith(child);
      if (scrollLeft > 0) Object.assign(child, { scrollLeft });
    }
  });
  while (element.childNodes.length > fresh.length) element.lastChild?.remove();
  if (!element.contains(document.activeElement))
    element.querySelectorAll<HTMLElement>(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

/** A part of a bar. `share` is between 0 and 1. */
export function segment(className: string, share: number, title = ''): HTMLElement {
  const element = h('span', { className, title });
  element.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return element;
}

export const bar = (...segments: HTMLElement[]): HTMLElement => h('span', 'bar', ...segments);

export function table(className: string, headings: Child[], rows: HTMLElement[]): HTMLElement {
  const head = h('thead', '', h('tr', '', ...headings.map((heading) => h('th', '', heading))));
  return h('table', className, head, h('tbody', '', ...rows));
}

export const cells = (...contents: Child[]): HTMLElement[] => contents.map((content) => h('td', '', content));

/** A list that grows as its end comes into view, so that its length costs nothing until then. */
export function growing<T>(into: Element, items: T[], draw: (item: T) => HTMLElement): HTMLElement {
  const end = h('div', 'list-end');
  let drawn = 0;
  const observer = new IntersectionObserver((seen) => seen.some((entry) => entry.isIntersecting) && grow());
  const grow = (): void => {
    into.append(...items.slice(drawn, (drawn += 100)).map(draw));
    observer.disconnect();
    if (drawn < items.length) observer.observe(end);
  };
  grow();
  return end;
}

/** Reads what the command packed under `id`. */
export async function unpack<T>(id: string): Promise<T> {
  const base64 = document.getElementById(encodeURIComponent(id))?.textContent ?? '';
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream('gzip'));
  return (await new Response(json).json()) as T;
}
